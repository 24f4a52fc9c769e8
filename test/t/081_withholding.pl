# Column lists, and that what is withheld reaches the subscriber by no route.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Article;
use Replicate::Backlog;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $subscriber = start_subscriber('subscriber', 'log_statement = all');
my $servers = [ start_publisher(), $subscriber ];

scenario $servers, 'lists', "
	CREATE TABLE item (a int, id int PRIMARY KEY, b text NOT NULL, c int, big text,
	                   twice int GENERATED ALWAYS AS (a * 2) STORED);
	ALTER TABLE item ALTER big SET STORAGE EXTERNAL;
	CREATE INDEX ON item (c); CREATE INDEX ON item (a, c);
	INSERT INTO item SELECT g, g, g, g, repeat(md5(g::text), 200) FROM generate_series(1, 9) g;
	CREATE TABLE keyless AS SELECT g % 2 AS a, g AS b FROM generate_series(1, 9) g;", sub {
	my ($pub, $sub) = @_;
	my %expected =
	  (item => 'SELECT id, c, big, twice FROM item', keyless => 'SELECT a FROM keyless');

	add_article($pub, 'item', columns => '{twice,id,c,big}');
	add_article($pub, 'keyless', columns => '{a}');
	$pub->subscribe($sub);
	delivers($pub, $sub, 'the first copy', %expected);
	is($sub->sql("SELECT count(*) FROM pg_indexes WHERE tablename = 'item'"),
		2, 'has the indexes on listed columns');
	$pub->sql(
		"UPDATE item SET a = -a; UPDATE item SET b = 'b', c = 0 WHERE id < 5;
		 UPDATE item SET id = 10 WHERE id = 1; DELETE FROM item WHERE id = 2;
		 UPDATE keyless SET b = b + 10; UPDATE keyless SET a = 5 WHERE b = 11; DELETE FROM keyless WHERE b = 12"
	);
	delivers($pub, $sub, 'the stream', %expected);

	$pub->sql(
		'ALTER TABLE item ADD d int DEFAULT 1, DROP big; ALTER TABLE item RENAME c TO e;
		ALTER TABLE item ALTER e TYPE numeric USING e + 0.5; UPDATE item SET e = 7 WHERE id = 3');
	delivers($pub, $sub, 'DDL', item => 'SELECT id, e, twice FROM item');
	alter_article($pub, 'item', columns => '{id,b,d}');
	delivers($pub, $sub, 'another list', item => 'SELECT id, b, d FROM item');
	alter_article($pub, 'item', columns => '{}');
	delivers($pub, $sub, 'no list', 'SELECT a, id, b, e, twice, d FROM item' => 'item');
	$pub->sql('ALTER TABLE item ADD f int DEFAULT 3; UPDATE item SET a = 0 WHERE id = 3');
	delivers($pub, $sub, 'DDL after that', 'SELECT a, id, b, e, twice, d, f FROM item' => 'item');
	alter_article($pub, 'item', columns => '{id,f}');
	delivers($pub, $sub, 'a list again', item => 'SELECT id, f FROM item');
	fails_with(
		$pub,
		'ALTER TABLE keyless DROP a',
		qr/column list/,
		qr/alter_article/, 'the last listed column cannot be dropped');
};

# Every name and value that must stay on the publisher has "secret" in it.
scenario $servers, 'routes', "
	CREATE TABLE person (name text PRIMARY KEY, shown boolean, big text,
	                     secret_pay text DEFAULT 'secret' CHECK (secret_pay <> ''),
	                     secret_number serial UNIQUE);
	ALTER TABLE person ALTER big SET STORAGE EXTERNAL;
	CREATE INDEX ON person (secret_pay); CREATE INDEX ON person (name) WHERE secret_pay = 'secret';
	CREATE VIEW pay AS SELECT secret_pay FROM person;
	INSERT INTO person VALUES ('ann', true, repeat('a', 9000)), ('secret 1', false, 'secret');
	CREATE TABLE note (id text PRIMARY KEY, name text REFERENCES person ON UPDATE CASCADE ON DELETE CASCADE);
	INSERT INTO note VALUES ('plain', 'ann'), ('secret', 'secret 1');
	CREATE TABLE memo (id text PRIMARY KEY, shown boolean);
	INSERT INTO memo VALUES ('plain', true), ('secret', false);", sub {
	my ($pub, $sub) = @_;
	my %expected = (
		'SELECT name, big FROM person' => 'SELECT name, big FROM person WHERE shown',
		note => "note WHERE id !~ 'secret'",
		memo => 'memo WHERE shown');

	$pub->call('drop_publication', 'p');
	$pub->publish;
	alter_article($pub, 'person', columns => '{name,big}', row_filter => 'shown');
	alter_article($pub, 'note', join_filter => 'person');
	alter_article($pub, 'memo', row_filter => 'shown');
	$pub->subscribe($sub);
	delivers($pub, $sub, 'the first copy', %expected);

	$pub->sql(
		"INSERT INTO person VALUES ('bob', true), ('cy', true), ('secret 2', false);
		 INSERT INTO note VALUES ('of cy', 'cy'), ('secret 2', 'secret 2');
		 UPDATE person SET secret_pay = 'secret raise';
		 DELETE FROM person WHERE name = 'secret 2';
		 UPDATE memo SET id = 'secret now', shown = false WHERE id = 'plain';
		 UPDATE memo SET id = 'open now', shown = true WHERE id = 'secret';
		 UPDATE person SET shown = false, big = 'secret' WHERE name = 'bob'");
	delivers($pub, $sub, 'the stream', %expected);

	$pub->sql(
		"ALTER TABLE person ADD secret_more text DEFAULT 'secret' || random();
		 ALTER TABLE person ALTER big TYPE varchar USING coalesce(big, left(secret_pay, 0)), ADD secret_too int;
		 ALTER TABLE person RENAME secret_pay TO secret_wage;
		 COMMENT ON COLUMN person.secret_wage IS 'secret';
		 CREATE INDEX ON person (lower(secret_wage));
		 CREATE STATISTICS secret_statistics ON name, secret_wage FROM person;
		 CREATE MATERIALIZED VIEW wages AS SELECT secret_wage FROM person;
		 GRANT SELECT (secret_wage) ON person TO PUBLIC;
		 ALTER TABLE person DROP secret_too;
		 ALTER TABLE memo ADD noise float8 DEFAULT random();");
	delivers($pub, $sub, 'DDL', %expected);

	$pub->sql('BEGIN; CREATE TABLE fresh (name text);'
		  . article_call('alter_article', 'fresh', row_filter => "name < 'p'")
		  . "INSERT INTO fresh VALUES ('open'), ('secret'); COMMIT");
	delivers(
		$pub, $sub,
		'a table that is created with its filter',
		fresh => "fresh WHERE name < 'p'");

	$sub->sql("UPDATE person SET big = 'drift'; DELETE FROM note; DELETE FROM memo");
	is(resync($pub), 'memo 1 0 0, note 2 0 0, person 0 0 2', 'a resync');

	$pub->pause_subscription;
	my ($lsn) = enqueue(
		$pub, "INSERT INTO memo VALUES ('skipped', true), ('secret skipped', false);
		INSERT INTO note VALUES ('skipped', 'ann'), ('secret skipped', 'secret 1')");
	$pub->call('skip_transaction', 's', $lsn);
	$pub->call('resume_subscription', 's');
	$pub->sync;
	is(make_good($pub), 'memo 1 0 0, note 1 0 0', 'apply_skipped');
	$pub->call('reinitialize', 's');
	delivers($pub, $sub, 'reinitialize', %expected);

	$sub->sql("DELETE FROM person WHERE name = 'ann'");
	$pub->sql("UPDATE person SET name = name");
	$pub->sync;
	is( rows_of($sub, 'person'),
		rows_of($pub, 'SELECT name, big FROM person WHERE shown'),
		'a repair');

	my ($dump) = run_command([ 'pg_dump', $sub->dsn ]);
	like($dump, qr/open now/, 'a dump shows what is published');
	unlike($dump, qr/secret/, 'and nothing else');
	my $log = slurp_file($subscriber->logfile);
	like($log, qr/open now/, "the subscriber's log shows what it was sent");
	is(join("\n", $log =~ /^(.*secret.*)$/mg), '', 'which is nothing that is withheld');
};

done_testing();
