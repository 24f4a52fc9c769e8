# When changes are lost or a server goes back in time, a subscription never looks healthy.
use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

sub retire
{
	my ($pub) = @_;

	$pub->call('drop_subscription', 's');
	$pub->call('drop_publication', 'p');
	return $pub->wait_for_no_trace;
}

sub reinitialize_mends
{
	my ($pub, $sub, $test_name) = @_;
	my $versions = row_versions($sub, 'item WHERE id = 3');
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	like($pub->status('hint'), qr/reinitialize/, "$test_name: the hint is to reinitialize");
	$pub->call('reinitialize', 's');
	$pub->sync;
	$pub->sql("INSERT INTO item VALUES (0, 'afresh')");
	is_mended($pub, $sub, "$test_name: which mends it");
	return is(row_versions($sub, 'item WHERE id = 3'), $versions, "$test_name: by difference");
}

# Each of these happens to the slot while capture is paused, and loses a change.
for my $fault (
	[ dropped => 'SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots' ],
	[
		advanced => q{
		SELECT set_config(name, 'replicate', false)
		  FROM pg_settings WHERE name = 'output_plugin_libraries';
		SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn())
		  FROM pg_replication_slots}
	],
	[
		invalidated => q{
		ALTER SYSTEM SET max_slot_wal_keep_size = 0;
		SELECT pg_reload_conf();
		} . 'SELECT txid_current(), pg_switch_wal(); CHECKPOINT;' x 3 . q{
		ALTER SYSTEM RESET max_slot_wal_keep_size;
		SELECT pg_reload_conf()}
	])
{
	my ($name, $damage) = @$fault;
	my ($pub, $sub) = replicated_pair($publisher, $subscriber, $name);

	$pub->backlog("INSERT INTO item VALUES (4, 'lost'); $damage");
	$pub->sql("INSERT INTO item VALUES (5, 'beyond the gap')");
	stops_with($pub, qr/slot/, "slot $name");
	like($pub->error($pub->sync_call), qr/slot/, "slot $name: wait_for_sync gives the cause");

	$pub->error("SELECT replicate.resume_subscription('s')");
	isnt($pub->error($pub->sync_call), '', "slot $name: resuming does not hide it");
	is($sub->sql('SELECT max(id) FROM item'), 3, "slot $name: nothing passes the gap");

	reinitialize_mends($pub, $sub, "slot $name");
	retire($pub);
}

# A new slot cannot be made until the transactions that are running have ended.
my ($pub, $sub) = replicated_pair($publisher, $subscriber, 'slotless');
my $open = $pub->session('BEGIN; SELECT txid_current()');
$pub->backlog($pub->slot_query('pg_drop_replication_slot(slot_name)')
	  . "; INSERT INTO item VALUES (4, 'lost')");
$pub->blocked_pid;
is($pub->status('state, lag'), 'retrying|', 'a lost slot shows before it is replaced');
$open->quit;
stops_with($pub, qr/slot/, 'and afterwards');
retire($pub);

# A restored subscriber.
($pub, $sub) = replicated_pair($publisher, $subscriber, 'restored');
$subscriber->backup('early');
$pub->sql('INSERT INTO item SELECT g, md5(g::text) FROM generate_series(4, 200000) g');
$pub->sync;
restore($subscriber, 'early');
$pub->sql('DELETE FROM item WHERE id = 1');
converges($pub, $sub, "a restored subscriber catches up from the queue's history");

$pub->sql('ALTER SYSTEM SET replicate.queue_history_size = 0; SELECT pg_reload_conf()');
$pub->wait_for('SELECT queue_size < 2e6 FROM replicate.capture_status');
restore($subscriber, 'early');
$pub->sql('DELETE FROM item WHERE id = 2');
stops_with($pub, qr/queue/, 'a subscriber older than the queue');
is($sub->sql('SELECT count(*) FROM item'), 3, 'nothing passes the gap in the queue');
reinitialize_mends($pub, $sub, 'a gap in the queue');
retire($pub);

# A restored publisher writes other transactions at the LSNs that the subscriber has seen.
($pub, $sub) = replicated_pair($publisher, $subscriber, 'rewound');
$publisher->stop;
$publisher->backup_fs_cold('early');
$publisher->start;
$pub->sql("INSERT INTO item VALUES (4, 'forgotten')");
$pub->sync;
$subscriber->stop;
restore($publisher, 'early');
$pub->sql(join '', map { "INSERT INTO item VALUES ($_, repeat('x', 1000));" } 10 .. 500);
$subscriber->start;
stops_with($pub, qr/restored|rewound|history/, 'a rewound publisher');
is($sub->sql('SELECT max(id) FROM item'), 4, 'the two histories are not mixed');
reinitialize_mends($pub, $sub, 'a rewound publisher');
retire($pub);

# A copy of the publisher.
($pub, $sub) = replicated_pair($publisher, $subscriber, 'copied');
$publisher->stop;
$publisher->backup_fs_cold('copy');
my $clone = PostgreSQL::Test::Cluster->new('clone');
$clone->init_from_backup($publisher, 'copy');
$clone->start;

my $copy = Replicate::Database->new($clone, 'copied');
$copy->sql("INSERT INTO item VALUES (4, 'from the copy')");
stops_with($copy, qr/copy|moved|another/, 'a copy of the publisher');
like($copy->status('hint'), qr/adopt\(\)/, 'the hint is to adopt it');
is($sub->sql('SELECT max(id) FROM item'), 3, "the copy leaves the original's subscriber alone");

$copy->call('adopt');
converges($copy, $sub, 'once adopted, it takes over');

$publisher->start;
$pub->sql("INSERT INTO item VALUES (5, 'from the original')");
stops_with($pub, qr/adopt|another/, 'the superseded original');
converges($copy, $sub, 'which can no longer write to the subscriber');

done_testing();
