# Tables that have another name, layout or type on the subscriber.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my ($publisher, $subscriber) = (start_publisher(), start_subscriber());
my $servers = [ $publisher, $subscriber ];
my $rows = 'SELECT g, g % 4, g FROM generate_series(1, 40) g';
my $item =
  "CREATE TABLE item (id serial PRIMARY KEY, n int, note varchar(9)); INSERT INTO item $rows;";

sub changes
{
	my @tables = @_;

	return join '', map {
		"UPDATE $_ SET n = n + 1 WHERE id % 3 = 0; DELETE FROM $_ WHERE id % 7 = 0;
		 UPDATE $_ SET id = id + 100 WHERE id < 10; INSERT INTO $_ VALUES (7, 0, 'new');"
	} @tables;
}

scenario $servers, 'names', $item, sub {
	my ($pub, $sub) = @_;
	my $copy = '"Far away"."it\'s"';

	add_article($pub, 'item', target => $copy);
	$pub->subscribe($sub);
	$pub->sql(changes('item'));
	delivers($pub, $sub, 'another schema and name', $copy => 'item');
	$pub->backlog(
		"CREATE TYPE mood AS ENUM ('good'); ALTER TABLE item ADD mood mood DEFAULT 'good', ADD m int;
		 ALTER TABLE item RENAME TO thing; ALTER TABLE thing RENAME n TO number;
		 UPDATE thing SET m = id; ALTER TYPE mood ADD VALUE 'bad'; UPDATE thing SET mood = 'bad' WHERE id = 7;
		 ALTER TYPE mood RENAME TO temper; ALTER TABLE thing ALTER note TYPE text, DROP m;
		 ALTER TABLE thing ALTER id TYPE bigint, ADD noise float8 DEFAULT random();
		 ALTER TABLE thing ALTER number TYPE text USING 'no. ' || id;
		 CREATE UNIQUE INDEX by_number ON thing (number); INSERT INTO thing (id) VALUES (5000000000)");
	delivers($pub, $sub, 'DDL', $copy => 'thing');
	is(columns_of($sub, $copy =~ s/'/''/r), columns_of($pub, 'thing'), 'gives the same columns');
	my $indexes = "SELECT count(*) FROM pg_indexes WHERE schemaname = 'Far away'";
	is($sub->sql($indexes), 2, 'and indexes');
	$pub->sql(
		"DROP INDEX by_number; ALTER TABLE thing DROP CONSTRAINT item_pkey;
		UPDATE thing SET number = 'same', id = 1");
	delivers($pub, $sub, 'keys are dropped', $copy => 'thing');

	alter_article($pub, 'thing', target => 'moved');
	$pub->sql('DELETE FROM thing WHERE noise < 0.5');
	delivers($pub, $sub, 'another target', moved => 'thing');
	alter_article($pub, 'thing', target => '');
	delivers($pub, $sub, 'no target', thing => 'thing');
	alter_article($pub, 'thing', target => 'moved');
	$pub->sql('ALTER TABLE thing ADD later int DEFAULT 1; DELETE FROM thing WHERE noise < 0.7');
	delivers($pub, $sub, 'an earlier target again', moved => 'thing');
	$pub->sql('DROP TABLE thing');
	$pub->sync;
	is($sub->sql("SELECT to_regclass('moved')"), '', 'the copy goes with its table');
};

scenario $servers, 'merged', "
	CREATE TABLE by_range (id int PRIMARY KEY, n int, note text) PARTITION BY RANGE (id);
	CREATE TABLE range_1 PARTITION OF by_range FOR VALUES FROM (0) TO (20);
	CREATE TABLE range_2 PARTITION OF by_range FOR VALUES FROM (20) TO (200) PARTITION BY HASH (id);
	CREATE TABLE range_2a PARTITION OF range_2 FOR VALUES WITH (MODULUS 2, REMAINDER 0);
	CREATE TABLE range_2b PARTITION OF range_2 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
	CREATE TABLE by_list (id int, n int, note text) PARTITION BY LIST (n);
	CREATE TABLE list_1 PARTITION OF by_list FOR VALUES IN (0, 1, NULL);
	CREATE TABLE list_rest PARTITION OF by_list DEFAULT;
	CREATE TABLE by_hash (id int, n int, note varchar(9)) PARTITION BY HASH (note);
	CREATE TABLE by_pair (id int, n bigint, note text) PARTITION BY HASH (n, note, id);
	SELECT format('CREATE TABLE %s_%s PARTITION OF by_%1\$s FOR VALUES WITH (MODULUS 3, REMAINDER %2\$s)', t, g)
	  FROM unnest('{hash,pair}'::text[]) t, generate_series(0, 2) g \\gexec
	"
  . join('',
	map { "INSERT INTO by_$_ $rows UNION SELECT 41, NULL, NULL;" } qw(range list hash pair)), sub {
	my ($pub, $sub) = @_;
	my %expected = map { ("flat_$_" => "by_$_") } qw(range list hash pair);

	add_article($pub, $expected{$_}, target => $_) for sort keys %expected;
	$pub->subscribe($sub);
	delivers($pub, $sub, 'partitions are merged', %expected);
	is($sub->sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'"),
		4, 'into plain tables');
	$pub->backlog(changes(values %expected) . 'TRUNCATE range_2a, list_1, hash_0, pair_1');
	delivers($pub, $sub, 'rows change partitions, and some are truncated', %expected);
	$pub->backlog(
		"CREATE TABLE list_9 PARTITION OF by_list FOR VALUES IN (9); INSERT INTO by_list VALUES (1, 9);
		 CREATE TABLE list_8 AS SELECT 'x' AS note, 8 AS n, 1 AS id;
		 ALTER TABLE by_list ATTACH PARTITION list_8 FOR VALUES IN (8); TRUNCATE list_rest;
		 ALTER TABLE by_range DETACH PARTITION range_2; UPDATE range_2 SET n = 0; DROP TABLE hash_1;
		 ALTER TABLE by_range ADD noise float8 DEFAULT random(); ALTER TABLE by_list RENAME n TO m;
		 ALTER TABLE by_list ADD more int DEFAULT 5; UPDATE by_list SET id = 2");
	delivers($pub, $sub, 'partitions come and go', %expected);
	$pub->sql(
		'DROP TABLE range_1; ALTER TABLE by_range DROP noise; ALTER TABLE by_range RENAME note TO remark;
		CREATE TABLE range_3 PARTITION OF by_range DEFAULT; INSERT INTO by_range VALUES (1, 1)');
	delivers($pub, $sub, 'DDL while there is no partition', %expected);
	$sub->sql('DELETE FROM flat_list; INSERT INTO flat_list VALUES (0, 100)');
	is(resync($pub), 'list_8 1 0 0, list_9 1 0 0, list_rest 0 1 0', 'a resync goes by partition');
	};

scenario $servers, 'prepared',
  "$item CREATE TABLE wide (LIKE item INCLUDING ALL); INSERT INTO wide $rows", sub {
	my ($pub, $sub) = @_;
	my %expected = (split => 'item', 'SELECT id, n, note FROM wider' => 'wide');

	$sub->sql(
		"CREATE TABLE split (id int PRIMARY KEY, n int, note varchar(9)) PARTITION BY RANGE (id);
		 CREATE TABLE split_1 PARTITION OF split FOR VALUES FROM (0) TO (20);
		 CREATE TABLE split_2 PARTITION OF split DEFAULT;
		 CREATE TABLE wider (note text, own int DEFAULT 1, n numeric, id bigint PRIMARY KEY)");
	add_article($pub, 'item', target => 'split');
	add_article($pub, 'wide', target => 'wider');
	$pub->subscribe($sub);
	$pub->sync;
	$pub->sql(changes(qw(item wide)));
	delivers($pub, $sub, 'plain to partitioned, and to another order and wider types', %expected);
	$pub->sql(
		'TRUNCATE item; ALTER TABLE item ADD m int; INSERT INTO item VALUES (1, 1, 1, 1);
		UPDATE wide SET note = NULL; ALTER TABLE wide ALTER n TYPE numeric USING n / 2.0');
	delivers($pub, $sub, 'TRUNCATE and DDL', %expected);
	is($sub->sql('SELECT count(*) FILTER (WHERE own = 1) = count(*) FROM wider'),
		't', 'keep its own columns');
  };

scenario $servers, 'east', $item, sub {
	my ($east, $sub) = @_;
	my $west = Replicate::Database->create($publisher, 'west');

	$west->sql("$item CREATE EXTENSION replicate");
	$west->call('create_publication', 'p', '{}');
	add_article($east, 'item', target => 'branch.east');
	add_article($west, 'item', target => 'branch.west');
	$_->subscribe($sub) for $east, $west;
	$east->sql(changes('item'));
	$west->sql('ALTER TABLE item DROP note; DELETE FROM item WHERE id > 9');
	delivers($east, $sub, 'one publisher', 'branch.east' => 'item');
	delivers($west, $sub, 'and another, into one database', 'branch.west' => 'item');
};

scenario $servers, 'reshaped', "CREATE SCHEMA shop;
	CREATE TYPE shop.mood AS ENUM ('good');
	CREATE TABLE shop.item (id int PRIMARY KEY, code int UNIQUE CHECK (code > 0), mood shop.mood, base int,
	                        twice int GENERATED ALWAYS AS (base * 2) STORED);
	CREATE TABLE shop.other (id int PRIMARY KEY);
	INSERT INTO shop.item VALUES (1, 1, 'good', 1), (2, 2, NULL, 2)", sub {
	my ($pub, $sub) = @_;

	$pub->call('drop_publication', 'p');
	$pub->publish;
	alter_article($pub, 'shop.other', target => 'copy');
	$pub->subscribe($sub);
	$pub->sync;
	alter_article($pub, 'shop.item', columns => '{id,code,mood,twice}');
	$pub->sql(
		'ALTER TABLE shop.item DROP CONSTRAINT item_code_key, DROP CONSTRAINT item_code_check;
		UPDATE shop.item SET code = 0, base = 5');
	delivers(
		$pub, $sub,
		'a table that becomes a copy keeps no constraint behind',
		'shop.item' => 'SELECT id, code, mood, twice FROM shop.item');
	$pub->backlog(
		'INSERT INTO shop.other VALUES (1); ALTER SCHEMA shop RENAME TO store;
		INSERT INTO store.other VALUES (2); ALTER TABLE store.item RENAME id TO key;
		ALTER TABLE store.item SET SCHEMA public; UPDATE item SET code = key');
	delivers(
		$pub, $sub, 'copies follow their schema',
		item => 'SELECT key, code, mood, twice FROM item',
		'store.copy' => 'store.other');

	$pub->sql("SELECT replicate.alter_publication('p', replicate_ddl => false)");
	$sub->sql('ALTER TABLE store.copy ADD n int');
	$pub->sql(
		'ALTER TABLE store.other ADD n int; UPDATE store.other SET n = 1; ALTER TABLE item ADD hidden int;
		UPDATE item SET code = 7');
	delivers(
		$pub, $sub, 'and DDL can be left to the DBA',
		item => 'SELECT key, code, mood, twice FROM item',
		'store.copy' => 'store.other');
};

done_testing();
