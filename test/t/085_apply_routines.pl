# Apply routines, ignored operations, and the script that has their templates.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $servers = [ start_publisher(), start_subscriber() ];
my $table = 'CREATE TABLE item (id int PRIMARY KEY, n int, big text);';
my $item = "$table ALTER TABLE item ALTER big SET STORAGE EXTERNAL;
	INSERT INTO item SELECT g, g, repeat('x', 3000 * g) FROM generate_series(1, 3) g;";

scenario $servers, 'routines', $item, sub {
	my ($pub, $sub) = @_;
	my $journal = "SELECT string_agg(what, ', ' ORDER BY id) FROM journal";

	$sub->sql(
		$table . q{
		CREATE TABLE journal (id serial, what text);
		CREATE PROCEDURE put(r item) LANGUAGE sql AS $$
		    INSERT INTO item SELECT r.*; INSERT INTO journal (what) VALUES ('put ' || r.id) $$;
		CREATE SCHEMA tools;
		CREATE FUNCTION tools.change(a item, b item) RETURNS void LANGUAGE sql AS $$
		    UPDATE public.item SET id = b.id, n = b.n, big = b.big WHERE id = a.id;
		    INSERT INTO public.journal (what) VALUES (concat_ws(' ', a.n, 'to', b.n, length(b.big))) $$;
		CREATE FUNCTION take(r item) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
		    IF r.n = 13 THEN RAISE 'unlucky'; END IF;
		    DELETE FROM item WHERE id = r.id; INSERT INTO journal (what) VALUES ('take ' || r.id); END $$;
	});
	add_article($pub, 'item', on_insert => 'put', on_update => 'tools.change', on_delete => 'take');
	$pub->subscribe($sub);
	$pub->sync;
	$pub->backlog(
		'INSERT INTO item VALUES (4, 4); UPDATE item SET n = 5 WHERE id = 4;
		DELETE FROM item WHERE id > 2; UPDATE item SET n = 0, id = 9 WHERE id = 2; DELETE FROM item WHERE id = 1;
		TRUNCATE item; INSERT INTO item VALUES (1, 13)');
	delivers($pub, $sub, 'routines apply the changes', item => 'item');
	is( $sub->sql($journal),
		'put 4, 4 to 5, take 3, take 4, 2 to 0 6000, take 1, take 9, put 1',
		'each once, in order and with whole rows');

	$pub->sql('DELETE FROM item');
	stops_with(
		$pub,
		qr/delete row \{"id": 1\} of table public.item.*unlucky/,
		'a routine that fails');
	$sub->sql(
		"CREATE OR REPLACE FUNCTION take(r item) RETURNS void LANGUAGE sql AS 'DELETE FROM item'");
	$pub->call('resume_subscription', 's');
	delivers($pub, $sub, 'and goes on when that is mended', item => 'item');

	$sub->sql('TRUNCATE journal');
	alter_article($pub, 'item', on_insert => '');
	$pub->sql('INSERT INTO item VALUES (1, 1); ALTER TABLE item ADD m int; UPDATE item SET n = 2');
	delivers($pub, $sub, 'a routine is removed, and DDL', item => 'item');
	is($sub->sql($journal), '1 to 2', 'the others stay');
};

scenario $servers, 'archive', "$item
	CREATE TABLE event (id int PRIMARY KEY) PARTITION BY RANGE (id);
	CREATE TABLE event_1 PARTITION OF event FOR VALUES FROM (0) TO (10);
	CREATE TABLE event_2 PARTITION OF event FOR VALUES FROM (10) TO (20);
	INSERT INTO event VALUES (1), (11);", sub {
	my ($pub, $sub) = @_;
	my $ids =
	  "SELECT string_agg(id::text, ' ' ORDER BY id) FROM (SELECT id FROM item UNION ALL TABLE event) i";

	add_article($pub, $_, on_delete => 'ignore') for qw(item event);
	$pub->subscribe($sub);
	$pub->sync;
	$pub->backlog(
		'DELETE FROM item WHERE id = 1; INSERT INTO item VALUES (4); DELETE FROM item WHERE id = 4;
		TRUNCATE item, event_2; INSERT INTO item VALUES (5, 0); UPDATE item SET n = 5; DROP TABLE event_1'
	);
	delivers($pub, $sub, 'an archive takes inserts and updates', 'item WHERE id = 5' => 'item');
	is($sub->sql($ids), '1 1 2 3 4 5 11', 'and keeps what is deleted, truncated or dropped');
	$sub->sql('UPDATE item SET n = -1 WHERE id = 5');
	is(resync($pub), 'item 0 0 1', 'a resync mends the rest');
	$pub->sql('ALTER TABLE item ADD noise float8 DEFAULT random()');
	$pub->sync;
	$pub->call('reinitialize', 's');
	delivers($pub, $sub, 'a rewrite and reinitialize', 'item WHERE id = 5' => 'item');
	is($sub->sql($ids), '1 1 2 3 4 5 11', 'keep those rows too');
	alter_article($pub, 'item', on_delete => '');
	delivers($pub, $sub, 'until it is an archive no more', item => 'item');
};

scenario $servers, 'ignored',
  "$item CREATE TABLE fixed (LIKE item INCLUDING ALL); INSERT INTO fixed TABLE item", sub {
	my ($pub, $sub) = @_;

	add_article($pub, 'item', on_insert => 'ignore');
	add_article($pub, 'fixed', on_update => 'ignore');
	$pub->subscribe($sub);
	$pub->sync;
	$pub->sql("INSERT INTO $_ VALUES (4, 4); UPDATE $_ SET n = 0; DELETE FROM $_ WHERE id = 1")
	  for qw(item fixed);
	delivers(
		$pub, $sub, 'inserts and updates can be ignored',
		item => 'item WHERE id < 4',
		fixed => 'SELECT id, id, big FROM fixed');
  };

scenario $servers, 'script', qq{$item
	CREATE SCHEMA "Odd"; CREATE TYPE "Odd".mood AS ENUM ('good', 'bad');
	CREATE TABLE "Odd"."a\$\$b" (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, "select" "Odd".mood,
	                          new_row int, found int GENERATED ALWAYS AS (new_row * 2) STORED);
	CREATE TABLE keyless (n int, doc json, hidden int);
	CREATE TABLE only_key (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY);
	CREATE VIEW total AS SELECT sum(n) FROM item;}, sub {
	my ($pub, $sub) = @_;
	my $odd = '"Odd"."a$$b"';

	add_article($pub, $_) for 'item', $odd, 'only_key', 'total';
	add_article($pub, 'keyless', columns => '{n,doc}', target => 'copy', on_insert => 'put');
	is($sub->error($pub->call('script_publication', 'p')),
		'', 'the script runs on an empty database');
	alter_article($pub, 'keyless', on_update => 'copy_update', on_delete => 'copy_delete');
	alter_article($pub, $_, map { ("on_$_" => "item_$_") } qw(insert update delete)) for 'item';
	alter_article($pub, $odd, map { ("on_$_" => qq{"Odd"."a\$\$b_$_"}) } qw(insert update delete));
	alter_article($pub, 'only_key', map { ("on_$_" => "only_key_$_") } qw(insert update delete));
	$pub->subscribe($sub);
	$pub->sync;
	$pub->sql(
		qq{INSERT INTO item VALUES (4); UPDATE item SET id = id + 10; DELETE FROM item WHERE id = 11;
		INSERT INTO $odd ("select", new_row) VALUES ('good', 1), ('good', 2), (NULL, 3);
		UPDATE $odd SET "select" = 'bad', new_row = 5; DELETE FROM $odd WHERE id = 1;
		UPDATE $odd SET id = DEFAULT WHERE id = 2;
		INSERT INTO only_key DEFAULT VALUES; UPDATE only_key SET id = DEFAULT;
		INSERT INTO keyless VALUES (1, '{}', 1), (1, '{}', 2), (NULL, NULL, 3), (1, '{}', 4);
		UPDATE keyless SET n = 2 WHERE hidden IN (2, 3); DELETE FROM keyless WHERE hidden = 1});
	delivers(
		$pub, $sub,
		'its templates work as routines',
		(map { $_ => $_ } 'item', $odd, 'only_key', 'total'),
		copy => 'SELECT n, doc FROM keyless');
};

done_testing();
