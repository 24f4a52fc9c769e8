# Refreshes of snapshot publications under migrations, interruptions and filters.
use strict;
use warnings FATAL => 'all';

use Replicate::Schema;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

{
	my ($pub, $sub) = database_pair(
		$publisher, $subscriber, 'migrations', q{
		CREATE ROLE keeper;
		CREATE TYPE size AS ENUM ('medium');
		CREATE TYPE crate AS (size size);
		CREATE DOMAIN digit AS int CHECK (VALUE < 5);
		CREATE TABLE a (id int PRIMARY KEY, x text, y int UNIQUE, crate crate, digit digit);
		CREATE TABLE b (id int PRIMARY KEY REFERENCES a, code text NOT NULL, p int, q text);
		CREATE TABLE log (day int PRIMARY KEY) PARTITION BY LIST (day);
		CREATE TABLE log_1 PARTITION OF log FOR VALUES IN (1);
		CREATE TABLE log_2 (day int PRIMARY KEY);
		INSERT INTO a VALUES (1, 'one', 1), (2, 'two', 2);
		INSERT INTO b VALUES (1, 'no number', 1, 'q');
		INSERT INTO log VALUES (1); INSERT INTO log_2 VALUES (2)});

	$pub->publish(kind => 'snapshot');
	$pub->subscribe($sub);
	$pub->sync;
	for (
		[ 'swapped unique values', 'UPDATE a SET y = -y; UPDATE a SET y = 3 + y' ],
		[
			'changes to types',
			q{ALTER TYPE size ADD VALUE 'small' BEFORE 'medium';
			  ALTER DOMAIN digit DROP CONSTRAINT digit_check; ALTER DOMAIN digit ADD CHECK (VALUE < 10);
			  UPDATE a SET crate = '(small)', digit = 9;
			  ALTER TABLE b ALTER code TYPE int USING length(code)}
		],
		[
			'swapped names',
			q{ALTER TABLE b RENAME p TO r; ALTER TABLE b RENAME q TO p; ALTER TABLE b RENAME r TO q;
			  ALTER TABLE a RENAME TO c; ALTER TABLE b RENAME TO a; ALTER TABLE c RENAME TO b}
		],
		[
			'an owner, row security, NOT NULL and a referenced key',
			q{ALTER TABLE a OWNER TO keeper, ADD n int NOT NULL DEFAULT 1, ENABLE ROW LEVEL SECURITY;
			  ALTER TABLE b RENAME CONSTRAINT a_pkey TO first_key}
		],
		[
			'partitions that come and go',
			'ALTER TABLE log DETACH PARTITION log_1; ALTER TABLE log ATTACH PARTITION log_2 DEFAULT'
		])
	{
		$pub->sql("$_->[1]; SELECT replicate.synchronize('s')");
		mirrors($pub, $sub, "a refresh follows $_->[0]");
	}

	$pub->sql(
		q{ALTER TABLE b DROP x; ALTER TABLE b RENAME y TO x; CREATE UNIQUE INDEX fleeting ON b (id);
		  BEGIN; SELECT replicate.synchronize('s'); ROLLBACK;
		  DROP INDEX fleeting; SELECT replicate.synchronize('s')});
	mirrors($pub, $sub, 'a call that is rolled back loses no change of the schema');

	$pub->sql(
		q{ALTER TABLE b ADD double int GENERATED ALWAYS AS (2 * id) STORED;
		  CREATE ROLE operator IN ROLE pg_read_all_data;
		  ALTER ROLE operator BYPASSRLS;
		  GRANT EXECUTE ON FUNCTION replicate.synchronize TO operator;
		  SET SESSION AUTHORIZATION operator; SELECT replicate.synchronize('s')});
	is($sub->sql('SELECT sum(double) FROM b'), 6, 'a role with a grant brings a generated column');

	$pub->sql(
		q{CREATE FUNCTION unprivileged(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
		    ASSERT current_user = 'keeper'
		           OR current_setting('session_replication_role') = 'origin';
		    RETURN $1; END $$;
		  ALTER FUNCTION unprivileged OWNER TO keeper;
		  ALTER TABLE a ADD CHECK (unprivileged(id) > unprivileged(0));
		  CREATE INDEX ON a (unprivileged(id)); SELECT replicate.synchronize('s');
		  INSERT INTO a VALUES (2, 2, 2, 'q'); ALTER TABLE a ALTER p SET NOT NULL, ALTER n TYPE bigint;
		  SELECT replicate.synchronize('s')});
	converges($pub, $sub, "an owner's code runs as the owner");

	fails_with(
		$pub, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT replicate.synchronize('s')",
		'snapshot',
		'READ COMMITTED',
		'an old view of the catalogs is refused');
}

{
	my ($pub, $sub) = database_pair($publisher, $subscriber, 'interrupted');

	# The first copy fails at its index, after it has committed the rows.
	$sub->sql('CREATE SEQUENCE item_pkey');
	$pub->publish(kind => 'snapshot');
	$pub->subscribe($sub, parameters => '{"n": 1}');
	$pub->wait_for_state('stopped');
	$sub->sql('DROP SEQUENCE item_pkey');
	$pub->sql("ALTER TABLE item RENAME id TO number; SELECT replicate.resume_subscription('s')");
	mirrors($pub, $sub, 'a first copy that was interrupted survives DDL');

	# A refresh that brings a new table waits here, after it has dropped the old one.
	my $halfway = sub {
		my $blocker = $sub->session('BEGIN; LOCK TABLE replicate.subscriber_tables IN SHARE MODE');
		my $refresh = $pub->start_sql("SELECT replicate.synchronize('s')");

		$sub->blocked_pid;
		return ($blocker, $refresh);
	};
	$pub->sql('DROP TABLE item; CREATE TABLE item AS SELECT 7 AS number');
	my ($blocker, $refresh) = $halfway->();
	$pub->sql(
		"SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query LIKE 'SELECT replicate.synchronize%'"
	);
	ok(!$refresh->finish, 'a refresh can be canceled');
	$blocker->quit;
	is($sub->sql('SELECT count(*) FROM item'), 3, 'and leaves a table that was to be replaced');

	($blocker, $refresh) = $halfway->();
	$pub->sql(q{SELECT replicate.alter_subscription('s', parameters => '{"n": 2}')});
	my $altered_at = $pub->sql('SELECT now()');
	$blocker->quit;
	$refresh->finish;
	converges($pub, $sub, 'the next one replaces it');
	is($pub->status("lag < extract(epoch FROM clock_timestamp() - '$altered_at') + 0.001"),
		't', 'parameters that change during a refresh cause another');
}

{
	my ($pub, $sub) = database_pair($publisher, $subscriber, 'nosync');

	$sub->sql("CREATE TABLE item (id int PRIMARY KEY, note text); INSERT INTO item VALUES (9, '')");
	$pub->publish(kind => 'snapshot');
	$pub->subscribe($sub, init => 'nosync');
	$pub->sync;
	$pub->sql("CREATE TABLE later AS SELECT 1 AS id; SELECT replicate.synchronize('s')");
	is_deeply($sub->contents, $pub->contents, 'a new table reaches a subscriber that had the rows');

	$sub->sql('DROP TABLE item');
	$pub->call('reinitialize', 's');
	$pub->sync;
	is_deeply($sub->contents, $pub->contents, 'reinitialize() brings back a table');

	$pub->call('drop_subscription', 's');
	ok($sub->wait_for('SELECT count(*) = 0 FROM replicate.subscriber_steps'),
		'a dropped subscription leaves no baseline');
}

{
	my ($pub, $sub) = database_pair(
		$publisher, $subscriber, 'side_by_side', q{
		CREATE TABLE shop (id int PRIMARY KEY, region text);
		CREATE TABLE sale (id int PRIMARY KEY, shop int REFERENCES shop, n int);
		CREATE TABLE spare (id int PRIMARY KEY);
		CREATE TABLE live (id int PRIMARY KEY);
		CREATE UNIQUE INDEX once ON sale (n);
		INSERT INTO shop VALUES (1, 'north'), (2, 'south');
		INSERT INTO sale VALUES (1, 1, 1), (2, 2, 2)});
	my $sales = "SELECT string_agg(id::text, ' ' ORDER BY id) FROM sale";

	$pub->sql(
		q{SELECT replicate.create_publication('p', tables => '{spare}', kind => 'snapshot');
		  SELECT replicate.add_article('p', 'shop', row_filter => $$region = replicate.parameter('region')$$);
		  SELECT replicate.add_article('p', 'sale', join_filter => 'shop');
		  SELECT replicate.create_publication('stream', tables => '{live}')});
	$pub->subscribe($sub, parameters => '{"region": "north"}', schedule => '200 ms');
	$pub->subscribe($sub, name => 'stream', publication => 'stream');
	$pub->sync;
	is($sub->sql($sales), '1', 'parameters and join filters hold');
	$pub->sql(q{SELECT replicate.alter_subscription('s', parameters => '{"region": "south"}')});
	$pub->sync;
	is($sub->sql($sales), '2', 'and follow a change');

	$subscriber->stop('immediate');
	$pub->wait_for_state('retrying');
	$pub->sql(
		q{SELECT replicate.drop_article('p', 'spare'); DROP INDEX once;
		  INSERT INTO sale VALUES (3, 2, 2); INSERT INTO live VALUES (1)});
	$subscriber->start;
	$pub->sync($_) for 's', 'stream';
	is($sub->sql($sales), '2 3', 'a subscriber that was down catches up, without a dropped index');
	is($sub->sql('TABLE live'), 1, 'and so does a stream beside it');

	$pub->sql("SELECT replicate.alter_subscription('s', schedule => '0')");
	$pub->call('synchronize', 's');
	$pub->sql('DELETE FROM sale WHERE id = 2');
	is($pub->sql("SELECT kind FROM replicate.diff('s', 'sale')"),
		'extra', 'diff() shows what waits');
	$pub->call('resync', 's');
	is($sub->sql($sales), '3', 'resync() sends it');
}

{
	my ($pub, $sub) = database_pair($publisher, $subscriber, 'routines');

	$sub->sql(
		q{CREATE TABLE item (id int PRIMARY KEY, note text);
		  CREATE PROCEDURE change(a item, b item) LANGUAGE plpgsql AS $$ BEGIN
		      IF b.note = 'bad' THEN RAISE 'refused by the routine'; END IF;
		      UPDATE item SET note = b.note WHERE id = a.id; END $$});
	$pub->publish(kind => 'snapshot', tables => '{}');
	$pub->sql("SELECT replicate.add_article('p', 'item', on_update => 'change')");
	$pub->subscribe($sub);
	$pub->sync;
	$pub->sql("UPDATE item SET note = 'bad' WHERE id = 1");
	like(
		$pub->error("SELECT replicate.synchronize('s')"),
		qr/refused by the routine/,
		"an apply routine's error fails the refresh");
	$pub->sql("UPDATE item SET note = 'good' WHERE id = 1; SELECT replicate.synchronize('s')");
	converges($pub, $sub, 'and the next one goes through it');
}

done_testing();
