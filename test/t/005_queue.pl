# The queue frees the publisher's WAL, and is freed in its turn.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'replicate.queue_history_size = 0');
my $subscriber = start_subscriber('subscriber', 'wal_writer_delay = 10s');
my ($pub, $sub) = replicated_pair($publisher, $subscriber, 'queue');

my $queue_size = 'SELECT queue_size FROM replicate.capture_status';

# Rewrites 10 MB that does not compress.
my $rewrite = 'UPDATE item SET note = md5(note) || left(note, -32) WHERE id > 3;';

sub wait_for_slot_past
{
	my ($lsn) = @_;

	# restart_lsn moves at the records of running transactions that a checkpoint writes.
	return wait_until(
		"the slot to pass $lsn",
		sub {
			$pub->sql(
				"SELECT pg_logical_emit_message(false, 'filler', repeat('x', 1100000));
			           CHECKPOINT");
			$pub->sql($pub->slot_query("restart_lsn > '$lsn'")) eq 't';
		});
}

$subscriber->stop;
$pub->sql(
	"INSERT INTO item
	 SELECT g, (SELECT string_agg(md5(g || '/' || n), '') FROM generate_series(1, 50) n)
	   FROM generate_series(4, 6500) g;" . $rewrite x 2);
ok(wait_for_slot_past($pub->sql('SELECT pg_current_wal_lsn()')),
	'a dead subscriber does not hold WAL');
is($pub->status('state'), 'retrying', 'its subscription is retrying');
cmp_ok($pub->sql($queue_size), '>', 20e6, 'its changes are in the queue');

crash($publisher);
$subscriber->start;
converges($pub, $sub, 'the queue alone brings it up to date, after a crash too');
ok($pub->wait_for("SELECT ($queue_size) < 2e6"), 'delivered changes are cleaned up');

$pub->sql("ALTER SYSTEM SET replicate.queue_history_size = '1GB'");
$publisher->restart;
$pub->sql($rewrite);
$pub->sync;
$pub->sql('ALTER SYSTEM RESET replicate.queue_history_size');
$publisher->restart;
ok($pub->wait_for("SELECT ($queue_size) < 2e6"),
	'also those in a table that was full at the start');

# The subscriber may lose its last commits in a crash, so the queue must still have them.
for my $round (1 .. 3)
{
	$pub->sql($rewrite . "UPDATE item SET note = 'round $round' WHERE id = 1");
	$pub->sync;
	$pub->wait_for("SELECT ($queue_size) < 2e6");
	crash($subscriber);
}
$pub->sql('DELETE FROM item WHERE id = 2');
converges($pub, $sub, 'cleanup frees only what is durable on the subscriber');

# The slowest subscription decides.
my $other = Replicate::Database->create($subscriber, 'other');
$pub->subscribe($other, name => 'other');
$pub->sync('other');
$pub->pause_subscription;
$pub->sql($rewrite x 2);
converges($pub, $other, 'a paused subscription does not hold up another', subscription => 'other');
$pub->call('resume_subscription', 's');
converges($pub, $sub, 'and finds its changes when resumed');

$pub->pause_subscription;
$pub->sql($rewrite);
$pub->sync('other');
$pub->call('drop_subscription', 's');
ok($pub->wait_for("SELECT ($queue_size) < 2e6"), 'dropping it frees what it held');

$pub->call('pause_subscription', 'other');
my $before = $pub->sql($queue_size);
$pub->sql("INSERT INTO item SELECT g, repeat('x', 1000) FROM generate_series(10001, 30000) g");
$pub->wait_for("SELECT pending_commands = 20000 FROM replicate.status");
cmp_ok($pub->sql($queue_size) - $before, '<', 2e6, '20 MB of repetitive changes are compressed');

$pub->sql(
	"CREATE DATABASE elsewhere;
	 \\connect elsewhere
	 CREATE TABLE filler AS SELECT generate_series(1, 100000)");
ok(wait_for_slot_past($pub->sql('SELECT pg_current_wal_lsn()')),
	"another database's WAL is not held");

done_testing();
