# Subscriptions that are delivered on a schedule or by synchronize(), pushed and pulled.
use strict;
use warnings FATAL => 'all';

use Replicate::Pull;
use Replicate::Test;
use Test::More;

# The agents share a process, until the last scenarios.
my $publisher = start_publisher('publisher', 'replicate.dedicated_agents = 0');
my $subscriber = start_puller();

sub rows
{
	my ($db) = @_;
	return $db->sql('SELECT count(*) FROM item');
}

# Returns when the row is queued.
sub add_row
{
	my ($pub) = @_;

	$pub->sql('INSERT INTO item SELECT max(id) + 1 FROM item');
	return $pub->wait_for('SELECT pending_transactions = 1 FROM replicate.status');
}

# Neither side has a connection to the other.
sub wait_for_rest
{
	my ($pub, $sub) = @_;

	wait_for_reason($pub, qr/its schedule|synchronize/);
	$pub->wait_for("SELECT count(*) = 0 FROM pg_stat_activity WHERE query LIKE 'CALL replicate.%'");
	return $sub->wait_for(
		"SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'replicate'");
}

for my $way (qw(push pull))
{
	my ($pub, $sub) = pull_pair($publisher, $subscriber, $way);
	my $home = $way eq 'push' ? $pub : $sub;

	$pub->publish;
	$way eq 'push'
	  ? $pub->subscribe($sub, schedule => '1 day')
	  : $sub->sql(pull_call($pub, schedule => '1 day'));
	$home->sync;
	is(rows($sub), 3, "$way: the first copy does not wait for the schedule");
	wait_for_rest($pub, $sub);
	like($home->status('state, waiting_for'), qr/^replicating\|its schedule, until/, "$way: rests");

	add_row($pub);
	like(
		$home->error("SELECT replicate.wait_for_sync('s', '300 ms')"),
		qr/timed out.*its schedule/s,
		"$way: wait_for_sync waits for the schedule");
	is(rows($sub), 3, "$way: and so do the changes");

	wait_for_rest($pub, $sub);
	fails_with($pub, $_, qr/not connected/, qr/on the subscriber/, "$way: $_ while it is away")
	  for $way eq 'pull' ? map { "SELECT replicate.$_('s')" } qw(validate resync synchronize) : ();
	$home->call('synchronize', 's');
	is(rows($sub), 4, "$way: synchronize");
	is($home->error($home->sync_call), '', "$way: after which there is nothing to wait for");

	wait_for_rest($pub, $sub);
	is( $pub->sql('SELECT durable_lsn = replicate.queue_head() FROM replicate.subscription_state'),
		't', "$way: the run has released the queue");
	add_row($pub);
	is($home->sql("SELECT subscriber_rows, missing FROM replicate.validate('s')"),
		'5|0', "$way: a comparison starts a run");

	$pub->sql("CREATE TABLE later AS SELECT 1 AS id");
	$home->sql("SELECT replicate.alter_subscription('s', schedule => '1 s')");
	for my $run (1 .. 2)
	{
		$pub->sql('INSERT INTO item SELECT max(id) + 1 FROM item');
		ok($sub->wait_for("SELECT count(*) = 5 + $run FROM item"),
			"$way: run $run comes by itself");
	}
	is($pub->sql("SELECT count(*) FROM replicate.history WHERE event = 'retrying'"),
		0, "$way: coming and going is no fault");

	fails_with(
		$home,
		"SELECT replicate.alter_subscription('s', apply_delay => '1 min')",
		qr/apply_delay and a schedule/,
		qr/0/, "$way: a schedule excludes a delay");
	$home->call('pause_subscription', 's');
	fails_with($home, "SELECT replicate.synchronize('s')",
		qr/paused/, qr/resume/, "$way: synchronize respects a pause");
	$home->call('resume_subscription', 's');

	$home->sql("SELECT replicate.alter_subscription('s', schedule => '0')");
	$pub->sql('DELETE FROM item WHERE id > 2');
	converges($pub, $sub, "$way: without a schedule it is continuous again");
	drop_pair($pub, $sub);
}

# A run ends although the publisher never stops writing.
configure($publisher, 'replicate.dedicated_agents', 8);
my ($pub, $sub) = pull_pair($publisher, $subscriber, 'busy');
$pub->init_pgbench;
$pub->publish;
my $load = $pub->start_pgbench('--rate=200');
$pub->subscribe($sub, schedule => '1 day');
ok(wait_for_reason($pub, qr/its schedule/), 'a run ends under load');
$pub->stop_pgbench($load);
$pub->call('synchronize', 's');
is_deeply($sub->contents, $pub->contents, 'and the next goes on from there');

# What only an agent can find out or mend does not wait for the schedule.
wait_for_rest($pub, $sub);
$pub->backlog(
	'DELETE FROM item WHERE id = 1;' . $pub->slot_query('pg_drop_replication_slot(slot_name)'));
converges($pub, $sub, 'a gap is mended', conflicts => 'extra');
wait_for_rest($pub, $sub);
my $epoch = $sub->sql('SELECT epoch FROM replicate.subscriber_positions');
$pub->call('adopt');
ok($sub->wait_for("SELECT epoch > $epoch FROM replicate.subscriber_positions"),
	'adopt() fences the subscriber');
wait_for_rest($pub, $sub);
my $stranger = Replicate::Database->create($subscriber, 'stranger');
$pub->sql("SELECT replicate.alter_subscription('s', dsn => '" . $stranger->dsn . "')");
ok($pub->wait_for("SELECT last_error ~ 'has no record' FROM replicate.status"),
	'a new dsn is looked at');
drop_pair($pub, $sub);

# A pull subscriber says where it stands, so one that has been restored does not pass for level.
($pub, $sub) = pull_pair($publisher, $subscriber, 'restored');
$pub->publish;
$pub->sql("SELECT replicate.alter_article('p', 'item', row_filter => 'id < 5')");
pull($sub, $pub, schedule => '1 day');
wait_for_rest($pub, $sub);
$subscriber->backup('early');
add_row($pub);
$pub->sql('INSERT INTO item VALUES (5)');
$sub->call('synchronize', 's');
wait_for_rest($pub, $sub);
my $ran_at = $pub->sql('SELECT ran_at FROM replicate.subscription_state');
$sub->sync;
is($pub->sql('SELECT ran_at FROM replicate.subscription_state'), $ran_at, 'dialling starts no run');
restore($subscriber, 'early');
$sub->sync;
is(rows($sub), 4, 'unless the subscriber has lost transactions');
drop_pair($pub, $sub);

($pub, $sub) = pull_pair($publisher, $subscriber, 'snapshots');
$pub->publish(kind => 'snapshot');
pull($sub, $pub);
wait_for_rest($pub, $sub);
$pub->sql('DELETE FROM item WHERE id = 1');
is($sub->status('waiting_for'), 'synchronize()', 'a pulled snapshot waits to be asked for');
$sub->call('synchronize', 's');
is(rows($sub), 2, 'and is refreshed then');
$sub->sql("SELECT replicate.alter_subscription('s', schedule => '1 s')");
$pub->sql('DELETE FROM item WHERE id = 2');
ok($sub->wait_for('SELECT count(*) = 1 FROM item'), 'or on its schedule');

done_testing();
