# What a remote distributor and its subscribers must remember, and forget, after restores and failover.

use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Disaster;
use Replicate::Distributor;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $distributor = start_distributor('distributor', archiving());
my ($pub, $dist, $sub) =
  distributed_trio([ $publisher, $distributor, start_subscriber() ], 'bank', $BANK);

# Ends the queue writer's back-off.
sub reconnect
{
	return $dist->sql("SELECT replicate.alter_publisher('source')");
}

sub skip_a_row
{
	my ($id) = @_;

	$dist->pause_subscription;
	$pub->sql("INSERT INTO branch VALUES ($id, 'skipped')");
	$dist->wait_for('SELECT pending_transactions = 1 FROM replicate.status');
	$dist->sql(
		"SELECT replicate.skip_transaction('s', lsn), replicate.resume_subscription('s')
	              FROM replicate.pending_transactions('s')");
	$pub->sql('INSERT INTO journal VALUES (0)');
	return $dist->sync;
}

# Waits until the publisher has let go of the WAL so far, and calls a function meanwhile.
sub release_wal
{
	my ($step) = @_;
	my $is_released =
	  $pub->slot_query("confirmed_flush_lsn > '${\ $pub->sql('SELECT pg_current_wal_lsn()')}'");

	$pub->sql('INSERT INTO journal VALUES (0)');
	$dist->sync;
	return wait_until('the slot to advance', sub { $step->(); $pub->sql($is_released) eq 't' });
}

$dist->sql("SELECT replicate.alter_publisher('source', sync_with_backup => true)");
$distributor->backup('base');
my $start = $pub->sql('SELECT pg_current_wal_lsn()');
$pub->sql('INSERT INTO journal VALUES (0)') for 1, 2;
$dist->sync;
is($pub->sql($pub->slot_query("confirmed_flush_lsn > '$start'")),
	'f', 'the publisher keeps what the distributor has not archived');
ok(release_wal(sub { archive_now($dist) }), 'and lets go of what it has');

skip_a_row(3);
recover($distributor, 'base');
$dist->call('adopt');
$dist->sync;
is(events($dist, 'gap', 'mending'),
	'', 'a distributor that is recovered from its archive needs no comparison');
is($dist->status("skipped, hint ~ 'apply_skipped'"),
	'1|t', 'and learns from the subscriber of a skip that it has lost');
is(make_good($dist), 'branch 1 0 0', 'which can be made good');

$dist->sql("ALTER SYSTEM SET replicate.conflict_retention = '1 s'; SELECT pg_reload_conf()");
$dist->wait_for(
	"SELECT replicate.alter_publisher('source', sync_with_backup => false) IS NOT NULL
                    AND NOT EXISTS (TABLE replicate.skipped_transactions)");
$dist->sql('ALTER SYSTEM RESET replicate.conflict_retention; SELECT pg_reload_conf()');
$dist->pause_subscription;
$dist->call('resume_subscription', 's');
$dist->sync;
is($dist->status('skipped'), '0', 'and does not come back once the log has dropped it');

$distributor->backup('stale');
skip_a_row(4);
release_wal(sub { });
restore($distributor, 'stale');
$dist->wait_for_state('stopped');
is_deeply(
	[ $dist->status('skipped'), $sub->sql('SELECT * FROM branch WHERE id = 4') ],
	[ 1, '' ],
	'after a gap, a lost skip is not mended away');
$dist->call('reinitialize', 's');
is_mended($dist, $sub, 'until that is asked for');

# This WAL has no changes, and is too little for a watermark.
$publisher->stop;
$publisher->backup_fs_cold('quiet');
$publisher->start;
reconnect();
$publisher->safe_psql('postgres', 'CREATE TABLE junk AS SELECT generate_series(1, 5000)');
$dist->sync;
restore($publisher, 'quiet');
reconnect();
$dist->sync;
cmp_ok(
	$pub->sql(
		"SELECT pg_current_wal_lsn() - '${\ $dist->sql('SELECT captured_lsn FROM replicate.capture_status')}'"
	),
	'>=', 0,
	'what a restore takes from the publisher no longer counts as captured');
$pub->pause_capture;
$pub->sql('INSERT INTO journal VALUES (1)');
fails_with($dist, "SELECT replicate.wait_for_sync('s', '0.2 s')",
	'timed out', '', 'so a change in its place is waited for');
$pub->call('resume_capture');
reconnect();
is_mended($dist, $sub, 'and arrives once');

# The subscriber has heard of none of the runs that its lineage would now list.
$dist->pause_subscription;
$publisher->stop;
$publisher->backup_fs_cold('before');
for (1 .. 11)
{
	$publisher->restart;
	$pub->wait_for(
		'SELECT max(started_at) = pg_postmaster_start_time() FROM replicate.server_runs');
}
reconnect();
$pub->sql("INSERT INTO branch VALUES (5, 'last copy')");
$dist->wait_for('SELECT pending_transactions = 1 FROM replicate.status');
restore($publisher, 'before');
$dist->call('resume_subscription', 's');
ok( $sub->wait_for('SELECT count(*) = 1 FROM branch WHERE id = 5'),
	'the last copy of a transaction reaches a subscriber that has missed restarts');
reconnect();
$dist->wait_for_state('stopped');
resync($dist, "tables => '{branch}', direction => 'to_publisher'");
$dist->call('reinitialize', 's');
is_mended($dist, $sub, 'and can be brought back');

# One connection string serves before and after the failover, and the old primary stays up.
$publisher->backup('standby');
my $standby = start_copy($publisher, 'standby', 'standby', has_streaming => 1);
my $ports = join ',', $standby->port, $publisher->port;
my $hosts = join ',', $standby->host, $publisher->host;
$dist->call('alter_publisher', 'source',
	"host=$hosts port=$ports dbname=bank target_session_attrs=read-write");
$pub->sql('INSERT INTO journal VALUES (2)');
my $session = $dist->session($dist->sync_call);
$dist->call('pause_capture');
$pub->wait_for($pub->slot_query('NOT active'));
$publisher->wait_for_catchup($standby, 'replay', $publisher->lsn('flush'));
$standby->promote;
$dist->{publisher} = my $successor = Replicate::Database->new($standby, 'bank');
$successor->sql("SELECT replicate.adopt(); INSERT INTO branch VALUES (6, 'after failover')");
$dist->call('resume_capture');
is_mended($dist, $sub, 'a distributor follows its publisher\'s failover');
is($session->query_safe('SET statement_timeout = \'20 s\'; ' . drift_call()),
	'', 'and so does a session that was linked to the old primary');
$session->quit;

done_testing();
