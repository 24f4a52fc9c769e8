# Views, materialized views, sequences and routines as articles.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Test;
use Test::More;

my $servers = [ start_publisher(), start_subscriber() ];
my $schema = q{
	CREATE TABLE item (id int PRIMARY KEY, n int);
	INSERT INTO item VALUES (1, 1), (2, 2);
	CREATE SCHEMA report;
	CREATE FUNCTION report.twice(int) RETURNS int IMMUTABLE RETURN $1 * 2;
	CREATE VIEW report.doubled AS SELECT id, report.twice(n) FROM item;
	CREATE MATERIALIZED VIEW total AS SELECT 1 AS id, sum(n) FROM item;
	CREATE UNIQUE INDEX ON total (id);
	CREATE SEQUENCE ticket; SELECT setval('ticket', 100);
	CREATE FUNCTION greet(text) RETURNS text RETURN 'hello ' || $1;
	CREATE FUNCTION greet(int) RETURNS text RETURN 'hello';
	CREATE PROCEDURE rest() LANGUAGE sql AS '';
	CREATE VIEW unlisted AS SELECT 1;
};
my @objects = ('report.doubled', 'total', 'ticket', 'greet(text)', 'rest');
my %expected = map { $_ => $_ } 'report.doubled', 'total', "greet('you')",
  "SELECT proname FROM pg_proc WHERE proname IN ('greet', 'rest') GROUP BY 1";

for my $when (qw(before after))
{
	scenario $servers, "added_$when", $schema, sub {
		my ($pub, $sub) = @_;

		add_article($pub, 'item');
		$pub->subscribe($sub) || $pub->sync if $when eq 'after';
		add_article($pub, $_) for @objects;
		$pub->subscribe($sub) if $when eq 'before';
		delivers($pub, $sub, 'the objects arrive', %expected);
		is($sub->sql("SELECT to_regclass('unlisted'), to_regprocedure('greet(int)')"),
			'|', 'and no others');
		is($sub->sql('SELECT last_value >= 100 FROM ticket'), 't', 'the sequence has its value');
		is( $pub->sql("SELECT string_agg(kind, ', ' ORDER BY kind) FROM replicate.articles"),
			'function, materialized view, procedure, sequence, table, view',
			'they are listed');

		$pub->sql(
			"UPDATE item SET n = 5; REFRESH MATERIALIZED VIEW total; UPDATE item SET n = 6;
			 CREATE OR REPLACE FUNCTION report.twice(int) RETURNS int IMMUTABLE RETURN \$1 * 3;
			 CREATE OR REPLACE FUNCTION greet(text) RETURNS text RETURN 'bye ' || \$1;
			 CREATE OR REPLACE VIEW report.doubled AS SELECT id, report.twice(n), n FROM item;
			 SELECT setval('ticket', 1000)");
		delivers($pub, $sub, 'REFRESH and new definitions follow', %expected);
		is($sub->sql('SELECT last_value >= 1000 FROM ticket'), 't', 'and so does the sequence');
		$pub->sql('REFRESH MATERIALIZED VIEW CONCURRENTLY total');
		delivers($pub, $sub, 'REFRESH CONCURRENTLY', %expected);

		$pub->call('drop_article', 'p', 'greet(text)');
		$pub->sql('DROP FUNCTION greet(text); DROP VIEW report.doubled');
		$pub->sync;
		is($sub->sql("SELECT to_regclass('report.doubled'), greet('you')"),
			'|bye you', 'an object is dropped there only while it is an article');
	};
}

scenario $servers, 'together', $schema, sub {
	my ($pub, $sub) = @_;

	$pub->subscribe($sub);
	$pub->sync;
	$pub->sql(join '', 'BEGIN;', (map { article_call('add_article', $_) } 'item', @objects),
		'COMMIT');
	delivers($pub, $sub, 'objects are added together with their table', %expected);
};

done_testing();
