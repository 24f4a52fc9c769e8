# Names, filters and values stay text in every statement of the main job.
use strict;
use warnings FATAL => 'all';
use Replicate::Test;
use Test::More;

# Short enough for the names that the server derives from it.  Perl passes its UTF-8 on as bytes.
my $odd = qq|'";\\ \$\$\$do\$ %s%1\$I\n--/*,{.\xc3\xa9\xe6\x97\xa5\\|;

sub literal
{
	my ($text) = @_;
	return "E'" . $text =~ s/(['\\])/$1$1/gr . "'";
}

sub identifier
{
	my ($text) = @_;
	return '"' . $text =~ s/"/""/gr . '"';
}

# <x> stands for a quoted name, <'x'> for a string, and [[...]] for a string that holds SQL.
sub expand
{
	my ($sql) = @_;

	$sql =~ s{\[\[(.*?)\]\]|<(\w+)>|<'(\w+)'>}
		{defined $1 ? literal(expand("$1")) : defined $2 ? identifier("$2$odd") : literal("$3$odd")}gse;
	return $sql;
}

local $ENV{PGCLIENTENCODING} = 'UTF8';
my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub) = database_pair($publisher, $subscriber, 'odd', expand(<<'SQL'));
CREATE ROLE <owner>; GRANT CREATE ON DATABASE odd TO <owner>; SET ROLE <owner>;
CREATE SCHEMA <s>; SET search_path = <s>;
CREATE TYPE <enum> AS ENUM (<'label'>);
CREATE DOMAIN <domain> AS text CONSTRAINT <check> CHECK (VALUE <> <'never'>);
CREATE FUNCTION <f>(<arg> text) RETURNS text IMMUTABLE RETURN <arg> || <'f'>;
CREATE SEQUENCE <seq>;
CREATE TABLE <t> (<key> text PRIMARY KEY, <e> <enum> DEFAULT <'label'>, <d> <domain> DEFAULT <'d'>,
                  <n> bigint DEFAULT nextval([[<seq>]]), <list> text[] DEFAULT ARRAY[<'a'>, NULL]);
CREATE INDEX <index> ON <t> (<f>(<key>));
CREATE TABLE <parted> (<key> text, <id> serial) PARTITION BY LIST (<key>);
CREATE TABLE <part> PARTITION OF <parted> FOR VALUES IN (<'k1'>);
CREATE VIEW <v> AS SELECT <key> FROM <t>;
CREATE POLICY <policy> ON <t> TO <owner> USING (<key> = <'k1'>);
COMMENT ON TABLE <t> IS <'comment'>;
INSERT INTO <t> VALUES (<'k1'>), (<'k2'>); INSERT INTO <parted> VALUES (<'k1'>);
CREATE SCHEMA <own>;
CREATE TABLE <own>.<parent> (<key> text PRIMARY KEY, <region> text, <hidden> int);
CREATE TABLE <own>.<child> (<id> int PRIMARY KEY, <key> text REFERENCES <own>.<parent>);
INSERT INTO <own>.<parent> VALUES (<'k1'>, <'north'>), (<'k2'>, <'south'>);
INSERT INTO <own>.<child> VALUES (1, <'k1'>), (2, <'k2'>);
SQL

sub on_publisher
{
	my ($sql) = @_;
	return $pub->sql(expand("SET search_path = <s>; $sql"));
}

sub on_subscriber
{
	my ($sql) = @_;
	return $sub->sql(expand("SET search_path = <s>; $sql"));
}

my $sync = $pub->sync_call =~ s/'s'/<'sub'>/r;

sub is_equal
{
	my ($test_name) = @_;
	my $schema = q{
		SELECT pg_describe_object(classid, objid, 0) FROM pg_depend
		 WHERE refobjid = [[<s>]]::regnamespace ORDER BY 1;
		SELECT attname, relowner::regrole, obj_description(attrelid), pg_get_expr(adbin, adrelid)
		  FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
		  LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
		 WHERE relnamespace = [[<s>]]::regnamespace AND attnum > 0 AND NOT attisdropped
		 ORDER BY relname, attname;
		SELECT * FROM <t> ORDER BY 1; SELECT * FROM <parted> ORDER BY 2;};
	my $parents = 'SELECT <key>, <region> FROM <own>.<parent> WHERE <region> = <\'north\'>';

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	on_publisher($sync);
	return is(
		on_subscriber("$schema TABLE <there>.<target> ORDER BY 1; TABLE <own>.<child> ORDER BY 1"),
		on_publisher(
			"$schema $parents ORDER BY 1;
			 SELECT c.* FROM <own>.<child> c JOIN ($parents) p USING (<key>) ORDER BY 1"),
		$test_name);
}

my $dsn = literal($sub->dsn . " application_name='" . $odd =~ s/(['\\])/\\$1/gr . "'");
on_publisher(<<"SQL");
SELECT replicate.create_publication(<'pub'>, schemas => ARRAY[<'s'>]);
SELECT replicate.add_article(<'pub'>, [[<own>.<parent>]], columns => ARRAY[<'key'>, <'region'>],
    target => [[<there>.<target>]], row_filter => [[<region> = replicate.parameter(<'p'>) AND <key> <> <'x'>]]);
SELECT replicate.add_article(<'pub'>, [[<own>.<child>]],
    join_filter => [[<own>.<child>.<key> = <own>.<parent>.<key>]]);
SELECT replicate.create_subscription(<'sub'>, <'pub'>, $dsn,
    parameters => jsonb_build_object(<'p'>, <'north'>));
SQL
is_equal('the first copy');
is(on_publisher("SELECT bool_and(ok) FROM replicate.check_setup($dsn)"), 't', 'check_setup');
is(on_publisher('SELECT bool_and(ok) FROM replicate.subscriptions, replicate.check_setup(dsn)'),
	't', 'the connection string as it is shown and dumped');

on_publisher(<<'SQL');
SET ROLE <owner>;
INSERT INTO <t> SELECT <'k'> || g FROM generate_series(1, 300) g;
UPDATE <t> SET <key> = <'moved'> WHERE <key> = <'k2'>; DELETE FROM <t> WHERE <n> > 10;
UPDATE <own>.<parent> SET <region> = <'north'>; INSERT INTO <own>.<child> VALUES (3, <'k2'>);
UPDATE <own>.<parent> SET <region> = <'south'> WHERE <key> = <'k1'>;
ALTER TYPE <enum> ADD VALUE <'more'>; ALTER TYPE <enum> RENAME VALUE <'more'> TO <'most'>;
ALTER TABLE <t> ADD <added> text DEFAULT <'default'>, ADD CONSTRAINT <c> CHECK (<f>(<key>) <> '');
ALTER TABLE <t> ADD <at> text DEFAULT <'at'> || now(), ADD <r> text DEFAULT <'r'> || random();
ALTER TABLE <t> RENAME <d> TO <renamed>;
CREATE TABLE <copy> AS TABLE <t>; ALTER TABLE <copy> RENAME TO <gone>; DROP TABLE <gone>;
CREATE TABLE <part2> PARTITION OF <parted> FOR VALUES IN (<'k2'>);
TRUNCATE <parted>; INSERT INTO <parted> VALUES (<'k1'>), (<'k2'>);
ALTER TABLE <own>.<parent> RENAME <region> TO <area>; ALTER TABLE <own>.<parent> RENAME <area> TO <region>;
COMMENT ON TABLE <t> IS <'another'>; GRANT SELECT (<key>) ON <t> TO PUBLIC;
SQL
is_equal('the stream and DDL');
is(on_subscriber('SELECT last_value >= 302 FROM <seq>'), 't', 'the sequence');

on_subscriber(q{DELETE FROM <t> WHERE <key> = <'k1'>; UPDATE <t> SET <added> = <'drift'>});
on_publisher(q{UPDATE <t> SET <e> = <'most'> WHERE <key> = <'k1'>;} . $sync);
is(on_publisher(q{SELECT key ->> <'key'> = <'k1'> FROM replicate.conflicts}), 't', 'a conflict');

my $scope = q{<'sub'>, ARRAY[ [[<t>]] ], condition => [[<key> = <'moved'>]]};
is(on_publisher("SELECT different FROM replicate.validate($scope)"), 1, 'a validation');
is( on_publisher(
		q{SELECT bool_and(subscriber_row ->> <'added'> = <'drift'>) FROM replicate.diff(<'sub'>, [[<t>]])}
	),
	't',
	'the differences');
is(on_publisher("SELECT updated FROM replicate.resync($scope)"), 1, 'a resync with a condition');

# Runs the status's hint as it is.
sub follow_hint
{
	return $pub->sql($pub->sql('SELECT hint FROM replicate.status'));
}

on_publisher(q{SELECT replicate.validate(<'sub'>)});
follow_hint();
is_equal('the hint for drift');

on_subscriber(q{INSERT INTO <t> VALUES (<'theirs'>)});
is( on_publisher(
		q{SELECT sum(inserted) FROM replicate.resync(<'sub'>, ARRAY[ [[<t>]] ], direction => 'to_publisher')}
	),
	1,
	'a resync to the publisher');

on_publisher($sync);
on_subscriber(q{ALTER TABLE <t> ADD CONSTRAINT <no> CHECK (<key> <> <'refused'>)});
on_publisher(q{INSERT INTO <t> VALUES (<'refused'>)});
$pub->wait_for("SELECT state = 'stopped' FROM replicate.status");
my $statement =
  $pub->sql('SELECT statement FROM replicate.status, replicate.browse_commands(error_lsn)');
follow_hint();
$pub->wait_for("SELECT state = 'stopped' FROM replicate.status");
on_publisher(
	q{SELECT replicate.skip_transaction(<'sub'>, error_lsn, ARRAY[ [[<t>]] ]) FROM replicate.status;}
	  . $sync);
on_subscriber('ALTER TABLE <t> DROP CONSTRAINT <no>');
is( $sub->sql(
		"BEGIN; $statement;"
		  . expand(q{SELECT count(*) FROM <s>.<t> WHERE <key> = <'refused'>; ROLLBACK})),
	1,
	'a browsed statement');
follow_hint();
is_equal('the hint for a skip');

my @diagram = split /\n/, $pub->sql('SELECT replicate.topology()');
is(scalar @diagram, 5, 'the diagram has a line for each node and link');
like($diagram[3], qr/^ +n1 -->\|"sub[^"\\%]+"\| n2$/, 'on which a name stays within its quotes');

on_publisher(q{SELECT replicate.reinitialize(<'sub'>)});
is_equal('starting over');

my $blank = Replicate::Database->create($subscriber, 'blank');
is($blank->error(on_publisher(q{SELECT replicate.script_publication(<'pub'>)})), '', 'the script');

done_testing();
