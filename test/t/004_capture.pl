# The log reader delivers what was committed and visible, and only that.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher(
	'publisher',
	'max_prepared_transactions = 4',
	"synchronous_standby_names = 'absent'",
	'synchronous_commit = local');
my $subscriber = start_subscriber();
my ($pub, $sub) = replicated_pair($publisher, $subscriber, 'capture');

# About 10 MB, which is enough to be streamed.
sub bulk
{
	my ($first) = @_;
	return "INSERT INTO item SELECT g, repeat(md5(g::text), 10)
	          FROM generate_series($first, $first + 24999) g;";
}

$pub->sql('BEGIN;' . bulk(100_000) . "ROLLBACK; INSERT INTO item VALUES (4, 'after')");
converges($pub, $sub, 'a rolled-back streamed transaction leaves nothing');

$pub->sql(
	join "\n",
	'BEGIN;',
	bulk(100_000),
	'SAVEPOINT a;',
	bulk(200_000),
	'SAVEPOINT b;',
	bulk(300_000),
	'TRUNCATE item;',
	'RELEASE b; ROLLBACK TO a;',
	"INSERT INTO item VALUES (200000, 'kept');",
	'SAVEPOINT c;',
	bulk(300_000),
	'RELEASE c;',
	'SAVEPOINT d; DELETE FROM item WHERE id < 4; ROLLBACK TO d;',
	'COMMIT;');
converges($pub, $sub, 'rolled-back savepoints in a streamed transaction leave nothing');
$pub->sql('TRUNCATE item');

# Two streamed transactions are open while a small one passes them.
my ($kept, $undone) = map { $pub->session('BEGIN;' . bulk($_)) } 100_000, 200_000;
$pub->sql("INSERT INTO item VALUES (1, 'small')");
converges($pub, $sub, 'open streamed transactions neither show nor hold others up');
ok($pub->wait_for('SELECT stream_txns > 0 FROM pg_stat_replication_slots'), 'they are streamed');

$pub->sql('SELECT pg_terminate_backend(' . $pub->worker_pid('log reader') . ', 60000)');
$undone->query_safe(bulk(400_000));
$kept->query_safe(bulk(300_000) . "UPDATE item SET note = 'seen' WHERE id = 1; COMMIT");
$undone->query_safe('ROLLBACK');
$_->quit for $kept, $undone;
converges($pub, $sub, 'a transaction streamed again after a restart of the reader arrives once');
$pub->sql('TRUNCATE item');

my $crashed = $pub->session('BEGIN;' . bulk(100_000));
$pub->sql("INSERT INTO item VALUES (1, 'small')");
$pub->sync;
crash($publisher);
$crashed->quit;
$pub->sql("INSERT INTO item VALUES (100000, 'after the crash')");
converges($pub, $sub, 'a streamed transaction that a crash ends leaves nothing');

# Prepared transactions.
$pub->sql(
	"BEGIN; INSERT INTO item VALUES (2, 'prepared'); PREPARE TRANSACTION 'small';
	 BEGIN; INSERT INTO item VALUES (3, 'prepared'); PREPARE TRANSACTION 'undone';
	 BEGIN;" . bulk(200_000) . "PREPARE TRANSACTION 'large';
	 INSERT INTO item VALUES (4, 'passes them')");
converges($pub, $sub, 'prepared transactions do not show');
$publisher->restart;
$pub->sql("COMMIT PREPARED 'large'; ROLLBACK PREPARED 'undone'; COMMIT PREPARED 'small'");
converges($pub, $sub, 'they arrive when committed, also after a restart');

# A commit that waits for a synchronous standby is in the WAL, but not yet visible.
my $waiting =
  $pub->start_sql('SET synchronous_commit = on', "INSERT INTO item VALUES (5, 'unconfirmed')");
$pub->wait_for("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'");

# Capture may hold later commits back too, so this is allowed to time out.
$pub->error("INSERT INTO item VALUES (6, 'later'); SELECT replicate.wait_for_sync('s', '1 s')");
is($sub->sql('SELECT count(*) FROM item WHERE id = 5'),
	0, 'a commit is not delivered before the publisher shows it');
$pub->sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
$waiting->finish;
converges($pub, $sub, 'and is delivered afterwards');

$pub->sql(
	q{
	CREATE ROLE anyone;
	SET ROLE anyone;
	SELECT pg_logical_emit_message(t, 'replicate', 'TRUNCATE item') FROM unnest('{t,f}'::bool[]) t;
	RESET ROLE;
	SET synchronous_commit = off;
	INSERT INTO item VALUES (7, 'asynchronous');
});
converges($pub, $sub, 'logical messages are ignored, and an asynchronous commit is awaited');

# Were the queue written by a process that others' snapshots leave out, readers would mark its
# rows as aborted.
$pub->pause_subscription;
my $script = $publisher->basedir . '/read_queue.sql';
append_to_file($script,
	"INSERT INTO item VALUES (1000000 + txid_current(), 'x');\n"
	  . join('', map { "SELECT count(*) FROM replicate.queue_$_;\n" } 0 .. 7));
ok($pub->start(qw(pgbench -n -c 3 -t 300 -f), $script)->finish, 'the queue is read as it grows');
$pub->sql('VACUUM');
$pub->call('resume_subscription', 's');
converges($pub, $sub, 'and loses no row');

done_testing();
