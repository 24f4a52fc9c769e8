# A copy of the publisher delivers nothing until it is adopted, and then fences off the original.

use strict;
use warnings FATAL => 'all';

use Replicate::Disaster;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my %command = (runbook('The publisher is cloned', 'let_go'), runbook('Failover', 'hold'));
my ($pub, $sub) = bank_pair($publisher, $subscriber, 'bank');

sub start_clone
{
	my ($name, %options) = @_;
	my $node = start_copy($publisher, $options{backup} // 'cold', $name, %options);
	return ($node, Replicate::Database->new($node, 'bank'));
}

sub is_fenced
{
	my ($db, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$db->sql("INSERT INTO branch VALUES (9, 'fenced')");
	stops_with($db, qr/adopted by another/, $test_name);
	$db->call('reinitialize', 's');
	like($db->error($db->sync_call), qr/adopted by another/, "$test_name: cannot start over");
	$db->sql($command{let_go});
	return $db->wait_for('SELECT count(*) = 0 FROM replicate.dropped_subscriptions');
}

$publisher->stop;
$publisher->backup_fs_cold('cold');
$publisher->start;
my ($first_node, $first) = start_clone('first');
my ($second_node, $second) = start_clone('second');
my $load = start_load($second);
stops_with($second, qr/copy of the publisher/, 'a clone');
like($second->status('hint'), qr/adopt\(\)/, 'the hint is to adopt it');
is(ledger_rows($sub), 0, "it leaves the original's subscriber alone");

$first->call('adopt');
$first->sync;
$first->pause_subscription;
$sub->sql(
	"INSERT INTO replicate.subscriber_conflicts (token, table_name, kind, resolution)
	 SELECT token, 'branch', 'update_missing', 'repaired' FROM replicate.subscriber_positions");
is_fenced($pub, 'the original');
is($sub->sql('DELETE FROM replicate.subscriber_conflicts RETURNING table_name'),
	'branch', "which leaves its successor's conflict records");
$first->call('resume_subscription', 's');
$second->sql($second->status('hint'));
more_rows($sub);
is_fenced($first, 'a clone that was adopted earlier');
more_rows($sub);
$second->stop_pgbench($load);
catches_up($second, $sub, 'the last to be adopted delivers, also after the others have let go');
$_->stop for $publisher, $first_node;

($publisher, $pub) = ($second_node, $second);
my $has_failover_slots =
  $pub->sql("SELECT current_setting('server_version_num')::int >= 170000") eq 't';
$pub->sql("SELECT pg_create_physical_replication_slot('standby', true)");
$load = start_load($pub);
$publisher->backup('base');
my ($standby, $successor) = start_clone(
	'standby',
	backup => 'base',
	has_streaming => 1,
	settings => [
		"primary_conninfo = '" . $pub->dsn . "'",
		'primary_slot_name = standby',
		'hot_standby_feedback = on',
		$has_failover_slots ? 'sync_replication_slots = on' : ()
	]);
more_rows($successor);

if ($has_failover_slots)
{
	$pub->sql($command{hold});
	wait_until(
		'the slot to be synchronized',
		sub {
			$pub->sql(
				"SELECT pg_logical_emit_message(false, 'filler', repeat('x', 1100000)), pg_log_standby_snapshot()"
			);
			$successor->sql($successor->slot_query('synced AND NOT temporary')) eq 't';
		});

	$standby->stop;
	more_rows($pub);
	$pub->wait_for(
		"SELECT waiting_for LIKE '%synchronized_standby_slots: standby' FROM replicate.status");
	my $delivered = ledger_rows($sub);
	$publisher->stop('immediate');
	$standby->start;
	cmp_ok($delivered, '<=', ledger_rows($successor), 'delivery has waited for the standby');
}
else
{
	$pub->stop_pgbench($load);
	$publisher->stop;
}
$standby->promote;
$successor->stop_pgbench($load);
$load = start_load($successor);
stops_with($successor, qr/copy of the publisher/, 'a promoted standby');
$successor->call('adopt');
$successor->sync;
more_rows($sub);
$successor->stop_pgbench($load);
is( events($successor, 'gap'),
	$has_failover_slots ? '' : 'gap',
	'there is a gap only without failover slots');
$has_failover_slots
  ? catches_up($successor, $sub, 'delivery goes on')
  : is_mended_by_itself($successor, $sub, qr/failover/, 'the subscriber is mended');

$publisher->start;
$pub->sql("SELECT replicate.resume_subscription('s')");
stops_with($pub, qr/adopted by another/, 'the former primary');

done_testing();
