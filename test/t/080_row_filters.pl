# Row filters and their parameters, also under DDL.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $servers = [ start_publisher(), start_subscriber() ];
my $north = "region = 'north'";
my $rows = "SELECT g, (ARRAY['north', 'south', NULL])[g % 3 + 1], g FROM generate_series(1, 30) g";
my $item = "CREATE TABLE item (id int PRIMARY KEY, region text, n int); INSERT INTO item $rows;";
my $parted = "
	CREATE TABLE parted (id int PRIMARY KEY, region text, n int) PARTITION BY RANGE (id);
	CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (15);
	CREATE TABLE high (n int, region text, id int NOT NULL);
	ALTER TABLE parted ATTACH PARTITION high FOR VALUES FROM (15) TO (1000);
	INSERT INTO parted $rows;";

sub filtered
{
	my ($filter, @tables) = @_;
	return map { $_ => "$_ WHERE $filter" } @tables;
}

scenario $servers, 'moves', "$item $parted
	CREATE TABLE keyless (id int, region text, n int);
	INSERT INTO keyless $rows UNION ALL $rows;
	CREATE TABLE by_key (id int PRIMARY KEY, n int);
	INSERT INTO by_key SELECT g, g FROM generate_series(1, 30) g;
	CREATE TABLE large (id int PRIMARY KEY, region text, n int, big text);
	ALTER TABLE large ALTER big SET STORAGE EXTERNAL;
	INSERT INTO large SELECT *, repeat(md5(random()::text), 200) FROM item;", sub {
	my ($pub, $sub) = @_;
	my @tables = qw(item parted keyless large);
	my %expected = (filtered($north, @tables), filtered('id % 2 = 0', 'by_key'));

	add_article($pub, $_, row_filter => $north) for @tables;
	add_article($pub, 'by_key', row_filter => 'id % 2 = 0');
	$pub->subscribe($sub);
	delivers($pub, $sub, 'the first copy', %expected);
	is($pub->sql("SELECT relreplident FROM pg_class WHERE relname = 'by_key'"),
		'd', 'a filter on the key needs no old rows');

	my $changes = join '', map {
		"UPDATE $_ SET region = CASE region WHEN 'north' THEN 'south' ELSE 'north' END WHERE id < 20;
		 UPDATE $_ SET n = n + 1;
		 UPDATE $_ SET region = NULL WHERE id % 7 = 0;
		 UPDATE $_ SET id = (SELECT max(id) + 1 FROM $_), region = 'north'
		  WHERE id = (SELECT min(id) FROM $_);
		 DELETE FROM $_ WHERE n % 11 = 0;
		 INSERT INTO $_ SELECT max(id) + 1, r, 0 FROM $_, (VALUES ('north')) v(r) GROUP BY r;"
	} @tables;
	$changes .= 'UPDATE by_key SET id = id + 101; UPDATE by_key SET n = n + 1;';
	$pub->sql($changes);
	delivers($pub, $sub, 'rows enter and leave', %expected);
	$pub->backlog($changes x 2);
	delivers($pub, $sub, 'also in a backlog', %expected);

	$sub->sql("DELETE FROM item; INSERT INTO item SELECT 1000, 'south', 0");
	my $count = $pub->sql("SELECT count(*) FROM item WHERE $north");
	is(drift($pub), "item $count 1 0", 'validation counts only published rows');
	is(resync($pub), "item $count 1 0", 'and a resync brings only those');
	$pub->sql("TRUNCATE item, parted; INSERT INTO parted $rows");
	delivers($pub, $sub, 'TRUNCATE', %expected);
};

scenario $servers, 'changes', $item, sub {
	my ($pub, $sub) = @_;
	my @kept = ($sub, 'item WHERE id BETWEEN 10 AND 19');

	add_article($pub, 'item', row_filter => 'n < 20');
	$pub->subscribe($sub);
	$pub->sync;
	my $versions = row_versions(@kept);
	alter_article($pub, 'item', row_filter => 'n >= 10');
	delivers($pub, $sub, 'another filter', filtered('n >= 10', 'item'));
	is($pub->sql('SELECT row_filter FROM replicate.articles'), '(n >= 10)', 'which is shown');

	$pub->pause_subscription;
	$pub->sql('UPDATE item SET n = 50 - n WHERE id NOT BETWEEN 10 AND 19');
	alter_article($pub, 'item', row_filter => 'n BETWEEN 5 AND 25');
	$pub->sql('UPDATE item SET n = n - 3 WHERE id NOT BETWEEN 10 AND 19');
	$pub->call('resume_subscription', 's');
	delivers($pub, $sub, 'a change amid a backlog', filtered('n BETWEEN 5 AND 25', 'item'));

	alter_article($pub, 'item', row_filter => '');
	delivers($pub, $sub, 'no filter', item => 'item');
	alter_article($pub, 'item', row_filter => 'id > 5');
	delivers($pub, $sub, 'a filter again', filtered('id > 5', 'item'));
	is(row_versions(@kept), $versions, 'only the difference has moved');
};

scenario $servers, 'parameters', "$item CREATE TABLE other (LIKE item INCLUDING ALL);
	INSERT INTO other $rows", sub {
	my ($pub, $sub) = @_;
	my $second = Replicate::Database->create($servers->[1], 'second');

	add_article($pub, 'item', row_filter => "region = replicate.parameter('region')");
	add_article($pub, 'other', row_filter => "n = ANY (replicate.parameter('ns')::int[])");
	$pub->subscribe($sub, parameters => '{"region": "north", "ns": [1, 2, 3]}');
	$pub->subscribe($second, name => 't', parameters => q({"region": "o''hare", "ns": []}));
	$pub->sql(
		"UPDATE item SET region = 'o''hare' WHERE id < 5; UPDATE other SET n = 3 WHERE id = 9");
	delivers($pub, $sub, 'one subscriber', filtered($north, 'item'), filtered('n < 4', 'other'));
	$pub->sync('t');
	is( rows_of($second, 'item', 'other'),
		rows_of($pub, 'item WHERE id < 5', 'other WHERE false'),
		'another gets other rows');

	my $versions = row_versions($sub, 'other WHERE n = 3');
	$pub->sql(
		q{SELECT replicate.alter_subscription('s', parameters => '{"region": "south", "ns": [3, 4]}')}
	);
	delivers(
		$pub, $sub,
		'other parameters',
		filtered("region = 'south'", 'item'),
		filtered('n IN (3, 4)', 'other'));
	is(row_versions($sub, 'other WHERE n = 3'), $versions, 'move only the difference');
};

scenario $servers, 'ddl', "$item
	CREATE FUNCTION is_small(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql
	    AS 'BEGIN RETURN \$1 < 25; END'", sub {
	my ($pub, $sub) = @_;
	my %expected = filtered("area = 'north' AND id < 25", 'thing');

	add_article($pub, 'item', row_filter => "$north AND is_small(id)");
	$pub->subscribe($sub);
	$pub->sync;
	$pub->backlog(
		"UPDATE item SET region = 'north' WHERE id = 1;
		 ALTER TABLE item RENAME region TO area; ALTER TABLE item RENAME TO thing;
		 ALTER FUNCTION is_small RENAME TO is_little;
		 UPDATE thing SET area = 'north' WHERE id = 2; UPDATE thing SET area = 'west' WHERE id = 3;");
	delivers($pub, $sub, 'renames', %expected);
	$pub->backlog(
		"UPDATE thing SET area = 'NORTH' WHERE id = 4;
		 ALTER TABLE thing ALTER area TYPE varchar(10) USING lower(area);
		 ALTER TABLE thing DROP n, ADD noise float8 DEFAULT random();
		 UPDATE thing SET area = 'north' WHERE id = 5;");
	delivers($pub, $sub, 'a type change that lets a row in, and other columns', %expected);

	for my $ddl (
		'ALTER TABLE thing DROP area',
		'ALTER TABLE thing ALTER id TYPE text',
		'DROP FUNCTION is_little')
	{
		fails_with($pub, $ddl, qr/row filter of table public.thing/, qr/alter_article/, $ddl);
	}
	$pub->sql(
		'ALTER TABLE thing REPLICA IDENTITY DEFAULT; UPDATE thing SET area = NULL WHERE id = 6');
	delivers($pub, $sub, 'the old rows stay in WAL', %expected);
	$pub->sql('DROP TABLE thing; DROP FUNCTION is_little');
	$pub->sync;
	is($sub->sql("SELECT to_regclass('thing')"), '', 'the table can be dropped');
};

scenario $servers, 'partitions', $parted, sub {
	my ($pub, $sub) = @_;

	add_article($pub, 'parted', row_filter => $north);
	$pub->subscribe($sub);
	$pub->sync;
	$pub->sql(
		"CREATE TABLE made PARTITION OF parted FOR VALUES FROM (1000) TO (2000);
		 INSERT INTO parted VALUES (1000, 'north', 0), (1001, 'south', 0);
		 CREATE TABLE attached (region text, id int NOT NULL, n int);
		 INSERT INTO attached VALUES ('north', 2000), ('south', 2001);
		 ALTER TABLE parted ATTACH PARTITION attached DEFAULT;
		 INSERT INTO parted VALUES (2002, 'north', 0), (2003, 'south', 0);");
	delivers($pub, $sub, 'new partitions take the filter', filtered($north, 'parted'));
	$pub->sql(
		"ALTER TABLE parted DETACH PARTITION high; UPDATE high SET n = 0;
		ALTER TABLE parted RENAME region TO area; UPDATE parted SET area = 'north' WHERE id = 1");
	delivers(
		$pub, $sub,
		'a detached one keeps it',
		filtered("area = 'north'", 'parted'),
		filtered($north, 'high'));

	$pub->sql(
		"CREATE TABLE whole (LIKE parted); INSERT INTO whole VALUES (20, 'north'), (21, 'south')");
	add_article($pub, 'whole');
	$pub->sync;
	$pub->sql('ALTER TABLE parted ATTACH PARTITION whole FOR VALUES FROM (15) TO (30)');
	delivers($pub, $sub, 'a published table comes under it', filtered("area = 'north'", 'parted'));
};

scenario $servers, 'owners',
  "CREATE ROLE clerk; GRANT CREATE ON SCHEMA public TO clerk; SET ROLE clerk;
	CREATE TYPE mood AS ENUM ('good', 'bad');
	CREATE TABLE item (id int, mood mood, tags text[], doc jsonb, at timestamptz) PARTITION BY HASH (id);
	CREATE TABLE item_0 PARTITION OF item FOR VALUES WITH (MODULUS 1, REMAINDER 0);
	CREATE FUNCTION is_clerk() RETURNS boolean IMMUTABLE RETURN current_user = 'clerk';", sub {
	my ($pub, $sub) = @_;
	my $filter =
	  "mood = 'good' AND 'a' = ANY (tags) AND doc ->> 'k' = 'v' AND at > '2020-01-01 00:00+00'";
	my $insert = q{INSERT INTO item SELECT 1, m, t, d, a FROM unnest('{good,bad}'::mood[]) m,
		(VALUES ('{a,b}'::text[]), ('{b}')) t(t), (VALUES ('{"k": "v"}'::jsonb), ('{}')) d(d),
		unnest('{2019-01-01,2021-01-01}'::timestamptz[]) a;};

	add_article($pub, 'item',
		row_filter => "$filter AND is_clerk() AND id = replicate.parameter('id')::int");
	$pub->sql($insert);
	$pub->subscribe($sub, parameters => '{"id": 1}');
	$pub->sync;
	$pub->sql("SET ROLE clerk; ALTER TABLE item ADD n int; $insert");
	delivers($pub, $sub, "filters on any type run as the table's owner", filtered($filter, 'item'));
};

scenario $servers, 'unusual',
  "CREATE TABLE base (id int PRIMARY KEY, n int, sign int GENERATED ALWAYS AS (sign(n)) STORED);
	CREATE TABLE heir (more int) INHERITS (base);
	CREATE TABLE narrow (id int PRIMARY KEY);
	CREATE TABLE user_of (id int REFERENCES narrow);
	INSERT INTO base VALUES (1, 1), (2, -1); INSERT INTO heir VALUES (3, 1), (4, -1);
	INSERT INTO narrow VALUES (1), (2); INSERT INTO user_of VALUES (1), (2);
	CREATE TYPE mood AS ENUM ('good', 'bad'); CREATE TABLE diary (id int PRIMARY KEY, mood mood)",
  sub {
	my ($pub, $sub) = @_;
	my %expected =
	  (filtered('n > 0', 'base', 'heir'), filtered('id > 1', 'narrow'), user_of => 'user_of');

	add_article($pub, 'base', row_filter => 'sign = 1');
	add_article($pub, $_) for qw(narrow user_of);
	add_article($pub, 'diary', row_filter => "mood = 'good'");
	$pub->subscribe($sub);
	$pub->sync;
	$pub->sql('BEGIN; INSERT INTO narrow VALUES (0), (3);'
		  . article_call('alter_article', 'narrow', row_filter => 'id > 1')
		  . 'INSERT INTO narrow VALUES (-1), (4); UPDATE base SET n = -n; COMMIT');
	delivers($pub, $sub, 'inheritance, a generated column, and a filter that breaks a foreign key',
		%expected);
	$pub->sql(
		"ALTER TABLE narrow ADD big text; ALTER TABLE narrow ALTER big SET STORAGE EXTERNAL;
		UPDATE narrow SET big = repeat('x', 9000); UPDATE narrow SET id = 5 WHERE id = 0");
	delivers($pub, $sub, 'a row enters with a large value in a new column', %expected);
	$pub->backlog(
		"INSERT INTO diary VALUES (1, 'good'), (2, 'bad'); ALTER TYPE mood RENAME VALUE 'good' TO 'fine';
		INSERT INTO diary VALUES (3, 'fine'), (4, 'bad')");
	delivers($pub, $sub, 'a label is renamed', filtered("mood = 'fine'", 'diary'));
  };

done_testing();
