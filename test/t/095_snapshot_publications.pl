# Snapshot publications: no capture, refreshes that move only the difference, and readers that see
# the old state or the new.
use strict;
use warnings FATAL => 'all';

use Replicate::Schema;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'wal_level = replica');
my $subscriber = start_subscriber();

my $bank = q{
	CREATE TYPE grade AS ENUM ('plain', 'gold');
	CREATE TABLE account (id serial PRIMARY KEY, balance int NOT NULL, grade grade DEFAULT 'plain');
	CREATE TABLE mirror (id int PRIMARY KEY REFERENCES account, balance int NOT NULL);
	CREATE TABLE remark (words text);
	INSERT INTO account (balance) SELECT 100 FROM generate_series(1, 5000);
	INSERT INTO mirror SELECT id, -100 FROM account;
	INSERT INTO remark VALUES ('twice'), ('twice');
	CREATE MATERIALIZED VIEW total AS SELECT sum(balance) FROM account;
};

sub snapshot_pair
{
	my ($name, %options) = @_;
	my ($pub, $sub) = database_pair($publisher, $subscriber, $name, $bank);

	$pub->sql("SELECT replicate.create_publication('p', kind => 'snapshot')");
	$pub->subscribe($sub, %options);
	converges($pub, $sub, "$name: the first copy arrives");
	return ($pub, $sub);
}

{
	my ($pub, $sub) = snapshot_pair('on_demand');

	is($pub->sql($pub->slot_query('count(*)')), 0, 'there is no slot');
	is($pub->sql('SELECT state FROM replicate.capture_status'), 'idle', 'nothing is captured');
	is($pub->sql("SELECT relreplident FROM pg_class WHERE relname = 'remark'"),
		'd', 'a keyless table keeps its replica identity');
	is($pub->status('state, waiting_for, lag > 0'),
		'replicating|synchronize()|t',
		'the status says how old the copy is, and what it waits for');

	my $before = $sub->contents;
	$pub->sql(
		q{UPDATE account SET balance = 7 WHERE id = 1; DELETE FROM mirror WHERE id = 2;
		  INSERT INTO account (balance) VALUES (1); INSERT INTO remark VALUES ('twice')});
	$pub->sync;
	is_deeply($sub->contents, $before, 'changes wait for a refresh');
	is($pub->sql("SELECT sum(missing + extra + different) FROM replicate.validate('s')"),
		4, 'validation counts them');
	is($pub->status('drift'), 0, 'but they are no drift');

	my $xmin = $sub->sql('SELECT xmin FROM account WHERE id = 3');
	$pub->call('synchronize', 's');
	is_deeply($sub->contents, $pub->contents, 'synchronize() returns with the subscriber equal');
	is($sub->sql("SELECT count(*) FROM account WHERE xmin::text <> '$xmin'"),
		2, 'only rows that differ are written');
	is($pub->sql('SELECT count(*) FROM replicate.conflicts'), 0, 'and they are no conflicts');
	is($sub->sql('SELECT last_value FROM account_id_seq'), 5001, 'sequences follow');
	is($sub->sql('TABLE total'), 499_908, 'materialized views are refreshed');

	$pub->sql(
		q{ALTER TYPE grade ADD VALUE 'silver' BEFORE 'gold';
		  CREATE TYPE mood AS ENUM ('calm');
		  ALTER TABLE account ADD mood mood DEFAULT 'calm', ALTER id TYPE bigint;
		  UPDATE account SET grade = 'silver' WHERE id = 4;
		  CREATE TABLE later AS SELECT id FROM account WHERE id < 9});
	$pub->call('synchronize', 's');
	is_deeply($sub->contents, $pub->contents, 'new tables, columns, types and labels arrive');

	for my $migration (
		q{CREATE VIEW rich AS SELECT id, balance FROM account WHERE balance > 50;
		  CREATE FUNCTION twice(int) RETURNS int IMMUTABLE LANGUAGE sql RETURN 2 * $1;
		  UPDATE account SET balance = id;
		  CREATE UNIQUE INDEX distinct_balance ON account (balance);
		  ALTER TABLE account ADD CHECK (balance = id), ALTER balance SET DEFAULT 1;
		  CREATE TABLE reading (day int, n int, PRIMARY KEY (day, n)) PARTITION BY LIST (day);
		  CREATE TABLE reading_1 PARTITION OF reading FOR VALUES IN (1);
		  INSERT INTO reading VALUES (1, 1)},
		q{DROP VIEW rich; DROP INDEX distinct_balance;
		  ALTER TABLE account DROP CONSTRAINT account_check, DROP mood, ALTER balance DROP DEFAULT;
		  ALTER TABLE remark RENAME words TO saying;
		  ALTER TABLE later RENAME TO earlier; CREATE TABLE later AS SELECT 'other' AS id;
		  CREATE VIEW rich AS SELECT balance FROM account WHERE balance > 70;
		  CREATE OR REPLACE FUNCTION twice(int) RETURNS int IMMUTABLE LANGUAGE sql RETURN $1 + $1;
		  ALTER TABLE reading ADD note text DEFAULT 'none'; CREATE INDEX ON reading (note);
		  CREATE TABLE reading_2 PARTITION OF reading FOR VALUES IN (2)},
		'DROP TABLE earlier, reading_1')
	{
		$pub->sql($migration);
		$pub->call('synchronize', 's');
		mirrors($pub, $sub, 'the schema follows a migration');
	}

	$sub->sql('ALTER TABLE mirror ADD CONSTRAINT small CHECK (balance < 0)');
	$before = $sub->contents;
	$pub->sql('UPDATE account SET balance = 0; UPDATE mirror SET balance = 1 WHERE id = 9');
	like(
		$pub->error("SELECT replicate.synchronize('s')"),
		qr/mirror.*violates check constraint "small"/,
		'a refresh that fails says why');
	is_deeply($sub->contents, $before, 'and leaves the old state whole');

	$pub->call('pause_subscription', 's');
	fails_with($pub, "SELECT replicate.synchronize('s')",
		'is paused', 'resume_subscription', 'a paused subscription is not refreshed');
	fails_with(
		$pub,
		"SELECT replicate.alter_subscription('s', apply_delay => '1 min')",
		'apply_delay does not apply',
		'transactional', 'options for a stream are refused');
	fails_with($pub, "SELECT replicate.create_publication('q')",
		'wal_level', 'logical', 'only a transactional publication needs logical WAL');
}

{
	my ($pub, $sub) = snapshot_pair('scheduled', schedule => '100 ms');
	my $script = $publisher->basedir . '/transfer.sql';

	PostgreSQL::Test::Utils::append_to_file(
		$script, q{\set id random(1, 5000)
		BEGIN;
		UPDATE account SET balance = balance + 1 WHERE id = :id;
		UPDATE mirror SET balance = balance - 1 WHERE id = :id;
		END;});
	my $load = $pub->start_pgbench('-f', $script, '-R', 300);
	my (%states, @sums);
	wait_until(
		'five refreshes',
		sub {
			my ($state, $sum) = split /\|/, $sub->sql(
				'SELECT a, a + m FROM (SELECT sum(balance) FROM account) a(a),
				                      (SELECT sum(balance) FROM mirror) m(m)');
			push @sums, $sum;
			$states{$state} = 1;
			return keys %states > 5;
		});
	is_deeply([ grep { $_ != 0 } @sums ], [], 'readers see the tables at one moment');
	$pub->stop_pgbench($load);
	converges($pub, $sub, 'wait_for_sync() waits for the next scheduled refresh');

	$pub->sql("SELECT replicate.alter_subscription('s', schedule => '1 day')");
	$pub->sync;
	like($pub->status('waiting_for'), qr/^its schedule, until /, 'the status names the next one');
}

{
	my ($pub, $sub) = database_pair($publisher, $subscriber, 'filtered', $bank);

	$pub->sql(
		q{SELECT replicate.create_publication('p', tables => '{}', kind => 'snapshot');
		  SELECT replicate.add_article('p', 'account', columns => '{id,balance}',
		                               row_filter => 'id <= 2', target => 'few', on_delete => 'ignore')});
	$pub->subscribe($sub);
	$pub->sync;
	$pub->sql(
		q{DELETE FROM mirror; DELETE FROM account WHERE id = 1; UPDATE account SET balance = 5;
		  SELECT replicate.synchronize('s')});
	is($sub->sql('SELECT * FROM few ORDER BY id'), "1|100\n2|5", 'the options of articles hold');

	$pub->sql("SELECT replicate.add_article('p', 'mirror')");
	$pub->sync;
	$pub->sql("SELECT replicate.drop_article('p', 'mirror')");
	$pub->call('synchronize', 's');
	is($sub->sql("SELECT count(*) FROM pg_index WHERE indrelid = 'mirror'::regclass"),
		1, 'a table that leaves the publication stays as it is');
}

done_testing();
