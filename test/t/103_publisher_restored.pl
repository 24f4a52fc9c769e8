# A restored publisher stops the subscribers that have what it has lost, and overwrites nothing.

use strict;
use warnings FATAL => 'all';

use Replicate::Disaster;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', archiving(), 'replicate.queue_history_size = 0');
my $subscriber = start_subscriber();
my %command = runbook('The publisher is restored', qw(adopt list bring_back go_on));
my ($pub, $sub) = bank_pair($publisher, $subscriber, 'bank');

sub back_up_cold
{
	my ($name) = @_;

	$publisher->stop;
	$publisher->backup_fs_cold($name);
	return $publisher->start;
}

# Returns what the subscriber holds, and the publisher's LSN, after the load has gone on.
sub write_what_will_be_lost
{
	my ($load) = @_;

	more_rows($sub);
	$pub->stop_pgbench($load);
	$pub->sync;
	return ($sub->contents, $pub->sql('SELECT pg_current_wal_lsn()'));
}

# The publisher writes other transactions at the LSNs that the subscriber has seen.
sub overtake
{
	my ($lsn) = @_;

	return wait_until(
		"LSN $lsn",
		sub {
			$pub->sql(
				"UPDATE branch SET name = name || '+'; SELECT pg_switch_wal();
		           SELECT pg_current_wal_lsn() > '$lsn'") =~ /t$/;
		});
}

sub leaves_alone
{
	my ($held, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$pub->wait_for(
		"SELECT state = 'stopped' AND last_error LIKE '%restored or rewound%' FROM replicate.status WHERE subscription = 's'"
	);
	$pub->call('resume_subscription', 's');
	like(
		$pub->error($pub->sync_call),
		qr/restored or rewound.*diff.*to_publisher.*reinitialize/s,
		"$test_name: stops with the cause and the commands, also when resumed");
	return is_deeply($sub->contents, $held, "$test_name: the subscriber is as it was");
}

sub goes_on
{
	my ($test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	my $load = start_load($pub);

	$pub->sync;
	more_rows($sub);
	$pub->stop_pgbench($load);
	return is_mended($pub, $sub, $test_name);
}

# A base backup loses the slot too, which must not be taken for a gap that can be mended.
$pub->sql("SELECT replicate.alter_subscription('s', validate_every => '1 s', auto_resync => true)");
my $load = start_load($pub);
$publisher->backup('base');
my ($held, $lsn) = write_what_will_be_lost($load);
$subscriber->stop;
restore($publisher, 'base');
overtake($lsn);
$subscriber->start;
leaves_alone($held, 'base backup');
fails_with(
	$pub,
	'SELECT replicate.resync(NULL)',
	'has transactions',
	'status', 'a resync of all subscriptions');

my $lost = ledger_rows($sub) - ledger_rows($pub);
is(scalar(() = $pub->sql($command{list}) =~ /^extra\|/mg), $lost, "the $lost lost rows are listed");
like($pub->sql($command{bring_back}), qr/^public\.ledger\|$lost\|0\|0/m, 'and brought back');
is_deeply($pub->contents, $held, 'the publisher has all that it had');
$pub->sql("$command{go_on} SELECT replicate.alter_subscription('s', validate_every => '0')");
goes_on('replication goes on');

# A cold copy keeps the slot. Here the queue also forgets the LSNs that were used twice.
$pub->sql("SELECT replicate.alter_publication('p', max_retention => '1 s')");
back_up_cold('cold');
($held, $lsn) = write_what_will_be_lost(start_load($pub));
$subscriber->stop;
restore($publisher, 'cold');
overtake($lsn);
fill_queue($pub, 2);
$pub->wait_for_state('expired');
$pub->wait_for("SELECT NOT replicate.queue_continues('$lsn')");
$pub->sql("SELECT replicate.alter_publication('p', max_retention => '1 day')");
$subscriber->start;
leaves_alone($held, 'cold copy');
$lost = ledger_rows($sub) - ledger_rows($pub);
like(resync($pub), qr/ledger 0 $lost 0/, 'a resync of that subscription discards what was lost');
goes_on('and replication goes on');
is( $pub->sql(
		"SELECT count(*) FROM replicate.conflicts WHERE table_name = 'public.ledger' AND kind = 'extra'"
	),
	$lost,
	'the discarded rows are kept');

# In the first copy, a subscriber gets transactions without its position moving.
$pub->call('drop_subscription', 's');
$sub = Replicate::Database->create($subscriber, 'second');
$sub->sql('CREATE TABLE journal (account int)');
my $writer = $pub->session("BEGIN; UPDATE account SET balance = -1");
$pub->subscribe($sub);
$pub->blocked_pid;
$publisher->backup('copying');
my $lock = $sub->session('BEGIN; LOCK journal IN SHARE MODE');
$writer->query_safe('COMMIT');
$writer->quit;
$sub->blocked_pid;
$pub->pause_subscription;
$lock->quit;
$held = $sub->contents;
$lsn = $pub->sql('SELECT pg_current_wal_lsn()');
is($sub->sql('SELECT max(balance) FROM account'), -1, 'a first copy has got half way');
$subscriber->stop;
restore($publisher, 'copying');
overtake($lsn);
$subscriber->start;
leaves_alone($held, 'first copy');
$pub->sql($pub->status('hint'));
goes_on('the hint discards what was lost');

# Of two subscribers, only the one that is past the recovery target stops.
my $behind = Replicate::Database->create($subscriber, 'behind');
$pub->subscribe($behind, name => 'behind');
$pub->sync('behind');
$load = start_load($pub);
$publisher->backup('archived');
$pub->call('pause_subscription', 'behind');
more_rows($sub);
$pub->sql("SELECT pg_create_restore_point('target')");
($held, $lsn) = write_what_will_be_lost($load);
archive_now($pub);
recover($publisher, 'archived', "recovery_target_name = 'target'");
overtake($lsn);
stops_with($pub, qr/copy of the publisher/, 'point-in-time recovery');
$pub->sql($command{adopt});
leaves_alone($held, 'point-in-time recovery');
$pub->call('resume_subscription', 'behind');
$pub->sync('behind');
is_deeply($behind->contents, $pub->contents, 'the subscriber that was behind goes on');
$pub->sql($command{go_on});
goes_on('and so does the other, when told to');

# The subscription itself can be among what is lost.
$pub->call('drop_subscription', $_) for qw(s behind);
$pub->wait_for('SELECT count(*) = 0 FROM replicate.dropped_subscriptions');
$publisher->backup('unsubscribed');
$pub->subscribe($sub, init => 'nosync');
($held, $lsn) = write_what_will_be_lost(start_load($pub));
restore($publisher, 'unsubscribed');
$pub->subscribe($sub, init => 'nosync');
leaves_alone($held, 'subscribed again');
$pub->sql($command{bring_back});
is_deeply($pub->contents, $held, 'its rows can be brought back');
$pub->sql($command{go_on});
goes_on('and it goes on');

done_testing();
