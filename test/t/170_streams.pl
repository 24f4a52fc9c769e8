# Parallel apply and a parallel first copy: what is divided, and exactly once across crashes.

use strict;
use warnings FATAL => 'all';

use Replicate::Backlog;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

my ($pub, $sub) = database_pair(
	$publisher, $subscriber, 'shop', q{
	CREATE TABLE item (id int PRIMARY KEY, n int NOT NULL DEFAULT 0, note text);
	CREATE TABLE named (name text, part int, n int, PRIMARY KEY (name, part));
	CREATE TABLE coded (id int PRIMARY KEY, code int UNIQUE);
	CREATE TABLE spelled (id numeric PRIMARY KEY, n int);
	CREATE TABLE log (n int, note text);
	INSERT INTO item SELECT generate_series(1, 60000);
	INSERT INTO named SELECT md5(n::text), n, 0 FROM generate_series(1, 2000) n;
	INSERT INTO coded SELECT n, n FROM generate_series(1, 5000) n;
	INSERT INTO spelled SELECT generate_series(1, 5000), 0;
	ANALYZE});
$pub->publish;

# The number of the subscriber's transactions that wrote the table's rows.
sub writers_of
{
	my ($rows) = @_;
	return $sub->sql("SELECT count(DISTINCT xmin::text) FROM $rows");
}

sub unsubscribe
{
	$pub->call('drop_subscription', 's');
	$sub->wait_for('SELECT count(*) = 0 FROM replicate.subscriber_positions');
	return $sub->sql('TRUNCATE item, named, coded, spelled, log');
}

# Makes a statement of the first stream on one of our tables wait, until the session ends.
sub hold_at
{
	my ($statement, $table) = @_;

	$sub->sql(
		"CREATE OR REPLACE TRIGGER hold BEFORE $statement ON replicate.$table
		 FOR EACH ROW EXECUTE FUNCTION public.hold();
		 ALTER TABLE replicate.$table ENABLE ALWAYS TRIGGER hold");
	return $sub->session('SELECT pg_advisory_lock(1)');
}

$sub->sql(
	q{CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS $$
	  BEGIN
	      IF TG_OP = 'DELETE' OR to_jsonb(NEW) @> '{"target": "public.item"}' AND to_jsonb(NEW) -> 'cut_lsn' <> 'null' THEN
	          PERFORM pg_advisory_xact_lock_shared(1);
	      END IF;
	      RETURN coalesce(NEW, OLD);
	  END $$});

fails_with(
	$pub,
	$pub->subscribe_call($sub, streams => $_),
	'between 1 and 16',
	'cores', "$_ streams") for 0, 17;

# The first copy
$pub->subscribe($sub, streams => 3);
converges($pub, $sub, 'the first copy over three streams');
is(writers_of('item'), 3, 'all of which load the large table');
is($sub->sql("SELECT count(*) FROM pg_indexes WHERE schemaname = 'public'"),
	5, 'the indexes are built');
is($pub->status('streams'), 3, 'the status says that there are several');

unsubscribe();
my $holder = hold_at('UPDATE', 'subscriber_tables');
$pub->subscribe($sub, streams => 3);
my $waiter = $sub->blocked_pid;
ok($sub->sql('SELECT count(*) BETWEEN 1 AND 59999 FROM item') eq 't',
	'a large table commits in parts');
$sub->sql("INSERT INTO item VALUES (0, 0, 'local'); SELECT pg_terminate_backend($waiter)");
$holder->quit;
converges($pub, $sub, 'and is mended if the last commit is lost', conflicts => 'extra');
$pub->sql('DELETE FROM replicate.conflict_log');
$sub->sql('DROP TRIGGER hold ON replicate.subscriber_tables');

unsubscribe();
$pub->sql("UPDATE item SET note = id % 59000");
$sub->sql('CREATE UNIQUE INDEX clash ON item (note)');
$pub->subscribe($sub, streams => 3);
stops_with($pub, qr/duplicate key.*clash/, 'rows of two streams that collide');
$sub->sql('DROP INDEX clash');

unsubscribe();
$holder = $sub->session('BEGIN; LOCK spelled IN ACCESS SHARE MODE');
$pub->subscribe($sub, streams => 3);
$sub->blocked_pid;
is($holder->query_safe('LOCK item, named, coded, log; SELECT 1'),
	1, 'no table stays locked while a reader is waited for');
$holder->quit;
converges($pub, $sub, 'and the copy goes on');

# What is divided
$pub->sql('UPDATE item SET n = n + 1');
converges($pub, $sub, 'a large transaction');
is(writers_of('item'), 3, 'is split by key');

$pub->sql('UPDATE item SET n = n + 1 WHERE id % 1000 = 0');
converges($pub, $sub, 'a small one');
is(writers_of('item WHERE id % 1000 = 0'), 1, 'commits whole');

$pub->backlog(
	q{UPDATE named SET n = n + 1; UPDATE coded SET code = -code; UPDATE spelled SET n = 1;
	  INSERT INTO log SELECT generate_series(1, 3000)});
converges($pub, $sub, 'a backlog over several kinds of table');
is(join(' ', map { writers_of($_) } qw(coded spelled log)),
	'1 1 1', 'those that could collide stay whole');

$pub->sql('UPDATE item SET id = -id');
converges($pub, $sub, 'keys that change');
$pub->sql('BEGIN; UPDATE item SET n = 5; UPDATE item SET id = -id; COMMIT');
converges($pub, $sub, 'keys that change late in a large transaction');
$pub->sql(
	q{BEGIN; UPDATE item SET note = repeat('x', 80); TRUNCATE log; INSERT INTO log VALUES (1); COMMIT}
);
converges($pub, $sub, 'a TRUNCATE late in one');

$sub->sql('DELETE FROM item WHERE id = 59000');
$pub->sql('UPDATE item SET n = 6');
converges($pub, $sub, 'a conflict in a large transaction', conflicts => 'update_missing');
$sub->sql('DELETE FROM named WHERE part = 7');
$pub->backlog('UPDATE named SET n = 7; UPDATE named SET n = 8');
converges($pub, $sub, 'and one in a backlog', conflicts => 'update_missing update_missing');
$pub->sql('DELETE FROM replicate.conflict_log');

# DDL there that queues up between two streams would wait for one, and the other for it.
$holder = $sub->session('BEGIN; SELECT FROM item WHERE id = 1 FOR UPDATE');
$pub->sql('UPDATE item SET n = 9');
$sub->blocked_pid;
my $ddl = $sub->start_sql('ALTER TABLE item SET (fillfactor = 90)');
$holder->quit;
ok($ddl->finish, 'DDL on the subscriber gets its turn');
converges($pub, $sub, 'beside a divided transaction');

# Between the commits
my %halts = (
	'the first stream is ended' => sub { $sub->sql("SELECT pg_terminate_backend($_[0])") },
	'the subscriber crashes' => sub { $sub->sql('CHECKPOINT'); crash($subscriber) },
	'the number of streams changes' => sub {
		$pub->pause_subscription;
		$sub->sql("SELECT pg_terminate_backend($_[0])");
		fails_with($pub, drift_call(), 'between the commits|changes pending',
			'resume', 'validation');
		fails_with(
			$pub,
			"SELECT replicate.skip_transaction('s', min(lsn)) FROM replicate.pending_transactions('s')",
			'already',
			'.',
			'a skip');
		$pub->sql("SELECT replicate.alter_subscription('s', streams => 2)");
		$pub->call('resume_subscription', 's');
	});
for my $halt (sort keys %halts)
{
	$holder = hold_at('DELETE', 'subscriber_shares');
	$pub->pause_subscription;
	enqueue(
		$pub,
		'INSERT INTO log SELECT generate_series(1, 3000)',
		'INSERT INTO named SELECT name, -max(abs(part)) - 2000, 0 FROM named GROUP BY name',
		'DELETE FROM item WHERE id IN (SELECT id FROM item ORDER BY md5(id::text) LIMIT 2000)');
	$pub->call('resume_subscription', 's');
	$waiter = $sub->blocked_pid;
	isnt($sub->sql('SELECT count(*) FROM replicate.subscriber_shares'),
		0, 'other streams are ahead');
	$halts{$halt}->($waiter);
	eval { $holder->quit; 1 } or note 'the session has gone with the server';
	converges($pub, $sub, "each change arrives once when $halt");
	is($sub->sql('SELECT count(*) FROM replicate.subscriber_shares'), 0,
		'and the records are gone');
}
$sub->sql('DROP TRIGGER hold ON replicate.subscriber_shares');

# Beside validation and crashes
seed_random();
my $script = $publisher->basedir . '/load.sql';
PostgreSQL::Test::Utils::append_to_file(
	$script, q{\set low random(1, 57000)
	BEGIN;
	SELECT pg_advisory_xact_lock(2);
	UPDATE item SET n = n + 1 WHERE id BETWEEN :low AND :low + 3000;
	INSERT INTO log VALUES (:low);
	COMMIT;
});
my $load = $pub->start_pgbench('-f', $script, '-R', 10, '--random-seed', 1 + int rand 1000);
for my $round (1 .. 4)
{
	is(drift($pub), '', "validation under load finds no drift, round $round");
	rand() < 0.5
	  ? crash($subscriber)
	  : $pub->sql('SELECT pg_terminate_backend(' . $pub->worker_pid('agent') . ')');
	$pub->sync;
}
$pub->stop_pgbench($load);
converges($pub, $sub, 'equal in the end');

# Where there is only one
fails_with(
	$pub,
	"SELECT replicate.create_publication('still', tables => '{item}', kind => 'snapshot');"
	  . $pub->subscribe_call($sub, name => 'x', publication => 'still', streams => 2),
	'streams does not apply',
	'Leave it out',
	'a snapshot publication');
fails_with(
	$pub,
	"SELECT replicate.create_publication('joined', tables => '{item}');
	 SELECT replicate.add_article('joined', 'coded', join_filter => 'coded.id = item.id');"
	  . $pub->subscribe_call($sub, name => 'x', publication => 'joined', streams => 2),
	'several streams and a join filter',
	'streams to 1',
	'a join filter');

done_testing();
