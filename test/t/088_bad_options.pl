# Options that cannot work are refused in the call, or stop only the subscription concerned.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Test;
use Test::More;

my $servers = [ start_publisher(), start_subscriber() ];
my $schema = q{
	CREATE TABLE item (id int PRIMARY KEY, n int, at timestamptz, note text);
	INSERT INTO item VALUES (1, 1), (2, 2);
	CREATE TABLE other (LIKE item INCLUDING ALL);
	CREATE TABLE part (id int, item int REFERENCES item, label text) PARTITION BY LIST (id);
	CREATE TABLE part_1 PARTITION OF part DEFAULT;
	CREATE VIEW notes AS SELECT note FROM other;
	CREATE PROCEDURE rest() LANGUAGE sql AS '';
};

scenario $servers, 'refused', $schema, sub {
	my ($pub, $sub) = @_;

	add_article($pub, 'item', row_filter => 'n > 0');
	$pub->subscribe($sub);
	$pub->sync;
	for my $case (
		[ qr/volatile/, other => row_filter => 'random() < 0.5' ],
		[ qr/immutable/, other => row_filter => 'at > now()' ],
		[ qr/immutable/, other => row_filter => 'note = current_user' ],
		[ qr/immutable/, other => row_filter => "at::date = '2020-01-01'" ],
		[ qr/subquery/, other => row_filter => 'id IN (SELECT 1)' ],
		[ qr/syntax error/, other => row_filter => 'true); DROP TABLE item; --' ],
		[ qr/must be type boolean/, other => row_filter => 'n' ],
		[ qr/"nothing" does not exist/, other => row_filter => 'nothing > 0' ],
		[ qr/must be a literal/, other => row_filter => "replicate.parameter(note) = 'x'" ],
		[ qr/needs parameter "x"/, other => row_filter => "note = replicate.parameter('x')" ],
		[ qr/lacks key column "id"/, other => columns => '{n}' ],
		[ qr/lacks partition key column "id"/, part => columns => '{item}' ],
		[ qr/lacks join column "item"/, part => columns => '{id}', join_filter => 'item' ],
		[ qr/no column "nothing"/, other => columns => '{id,nothing}' ],
		[ qr/same target public.item/, other => target => 'item' ],
		[ qr/invalid target/, other => target => 'pg_catalog.other' ],
		[ qr/invalid target/, other => target => 'a.b.c' ],
		[ qr/exactly one foreign key/, other => join_filter => 'item' ],
		[ qr/invalid join_filter/, other => join_filter => 'other.n = item.id OR true' ],
		[ qr/invalid join_filter/, other => join_filter => 'other.n > item.id' ],
		[ qr/cannot be compared/, other => join_filter => 'other.note = item.id' ],
		[ qr/not in the publication/, part => join_filter => 'part.id = other.id' ],
		[
			qr/both a join filter and apply routines/, part => join_filter => 'item',
			on_delete => 'ignore'
		],
		[ qr/invalid value for on_insert/, other => on_insert => 'a.b.c' ],
		[ qr/no procedure/, other => replicate_execution => 'true' ],
		[ qr/tables have options/, rest => replicate_execution => 'true' ],
		[ qr/no rows to filter/, notes => row_filter => 'true' ],
		[ qr/needs table public.other/, 'notes' ],
		[ qr/does not exist/, 'nothing' ])
	{
		my ($cause, @arguments) = @$case;
		fails_with($pub, article_call('add_article', @arguments), $cause, qr/\S/, "@arguments");
	}
	is($pub->sql('SELECT table_name FROM replicate.articles'), 'public.item', 'nothing was added');

	add_article($pub, 'part', join_filter => 'item');
	add_article($pub, 'other', target => 'taken');
	fails_with(
		$pub,
		article_call('alter_article', 'item', join_filter => 'item.id = part.id'),
		qr/follow itself/,
		qr/chain/, 'a cycle of join filters');
	fails_with(
		$pub,
		article_call('alter_article', 'part_1', row_filter => 'true'),
		qr/has options already/,
		qr/partitions/, 'options of a partition and of its parent');
	fails_with(
		$pub,
		"SELECT replicate.drop_article('p', 'item')",
		qr/follows table/,
		qr/drop it last/,
		'dropping a parent');
	fails_with(
		$pub,
		'ALTER TABLE item RENAME TO taken',
		qr/same target public.taken/,
		qr/its own/, "DDL that takes another table's target");
	$pub->sync;
	$sub->sql('CREATE TABLE late (id int)');
	$pub->sql('CREATE TABLE late (id int)');
	fails_with(
		$pub,
		article_call('add_article', 'late', on_insert => 'nothing'),
		qr/routine nothing\(public.late\) does not exist/,
		qr/script_publication/, 'a missing routine');
	delivers($pub, $sub, 'the subscription is unharmed', item => 'item');
};

scenario $servers, 'failing', $schema, sub {
	my ($pub, $sub) = @_;
	my $other = Replicate::Database->create($servers->[1], 'other');
	my $failure = qr/row filter of table public.item fails for row \{"id": 2\}: division by zero/;

	add_article($pub, 'item', row_filter => "10 / (n - replicate.parameter('pole')::int) > 0");
	fails_with(
		$pub,
		$pub->subscribe_call($sub),
		qr/needs parameter "pole"/,
		qr/parameters =>/,
		'no parameter');
	fails_with(
		$pub,
		$pub->subscribe_call($sub, parameters => '{"pole": "north"}'),
		qr/invalid input syntax/,
		qr/parameters/, 'a parameter of the wrong type');
	$pub->subscribe($other, name => 't', parameters => '{"pole": -1}');
	$pub->subscribe($sub, parameters => '{"pole": 2}');
	stops_with($pub, $failure, 'a filter that fails in the first copy');
	$pub->sql(q{SELECT replicate.alter_subscription('s', parameters => '{"pole": 0}')});
	$pub->call('resume_subscription', 's');
	delivers($pub, $sub, 'which goes on with other parameters', item => 'item');

	$pub->sql('UPDATE item SET n = 0 WHERE id = 2; INSERT INTO item VALUES (3, 3)');
	stops_with($pub, $failure, 'a filter that fails in the stream');
	$pub->sync('t');
	is(rows_of($other, 'item'), rows_of($pub, 'item'), 'another subscription goes on');
	alter_article($pub, 'item', row_filter => 'n > 0');
	$pub->call('resume_subscription', 's');
	delivers($pub, $sub, 'and so does that one, with another filter', item => 'item WHERE n > 0');
};

scenario $servers, 'rights', q{
	CREATE ROLE admin; CREATE ROLE clerk; CREATE ROLE other;
	CREATE FUNCTION is_shown(int) RETURNS boolean IMMUTABLE RETURN $1 > 0;
	CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (id int REFERENCES parent);
	ALTER FUNCTION is_shown OWNER TO admin; ALTER TABLE parent OWNER TO clerk; ALTER TABLE child OWNER TO other;
	GRANT SELECT ON parent, child TO admin}, sub {
	my ($pub) = @_;
	my $join = article_call('add_article', 'child', join_filter => 'parent');
	my $as_admin = 'GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA replicate TO admin; SET ROLE admin;';

	fails_with(
		$pub,
		$as_admin . article_call('add_article', 'parent', row_filter => 'is_shown(id)'),
		qr/permission denied for a function/,
		qr/built-in/,
		"code that would gain the owner's rights");
	is($pub->error($as_admin . article_call('add_article', 'parent', row_filter => 'id > 0')),
		'', 'built-in code');
	fails_with($pub, $join, qr/cannot read/,
		qr/SELECT/, "a parent that the child's owner cannot read");
	$pub->sql('GRANT SELECT ON parent TO other');
	fails_with($pub, $join, qr/another owner/,
		qr/one owner/, "a parent whose code would gain the rights of a child's owner");
	$pub->sql("ALTER TABLE parent OWNER TO other; $join");
	fails_with(
		$pub,
		'ALTER TABLE parent OWNER TO clerk',
		qr/no longer be valid/,
		qr/alter_article/, 'also by DDL');
};

done_testing();
