# The subscriber's schema as script_schema() writes it, with pg_dump as the oracle.
use strict;
use warnings FATAL => 'all';

use FindBin;
use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;
use Test::More;

my $publisher = start_node('publisher');
my $subscriber = start_node('subscriber');
$publisher->safe_psql('template1', 'CREATE EXTENSION replicate');
my $version = $subscriber->safe_psql('postgres', 'SHOW server_version_num');

my $all_tables = q{ARRAY(SELECT oid FROM pg_class
                         WHERE relkind = 'r' AND relpersistence = 'p' AND oid >= 16384
                           AND relnamespace <> 'replicate'::regnamespace)};
my $all_schemas = q{ARRAY(SELECT oid FROM pg_namespace
                          WHERE nspname !~ '^(pg_|information_schema$|replicate$)')};

sub start_node
{
	my ($name) = @_;
	my $node = PostgreSQL::Test::Cluster->new($name);
	$node->init(extra => [ '--encoding=UTF8', '--no-locale' ]);
	$node->append_conf('postgresql.conf', "shared_buffers = 16MB\nlog_statement = none");
	$node->start;
	return $node;
}

sub create_databases
{
	my ($db, $sql) = @_;
	$_->safe_psql('postgres', "CREATE DATABASE $db") for $publisher, $subscriber;
	$publisher->safe_psql($db, $sql);
	return;
}

sub script_call
{
	my (%options) = @_;
	return sprintf 'replicate.script_schema(%s, %s, %d)',
	  $options{tables} ? "'{$options{tables}}'::regclass[]::oid[]" : $all_tables,
	  $options{schemas} // ($options{tables} ? q{'{}'} : $all_schemas),
	  $options{version} // $version;
}

sub dump_database
{
	my ($node, $db, @options) = @_;
	my ($dump, $errors) =
	  run_command([ 'pg_dump', '--exclude-schema=replicate', @options, $node->connstr($db) ]);
	die $errors if $errors =~ /error:/;
	$dump =~ s/^--\n-- Name: (EXTENSION )?replicate; .*?^--\n\n.*?;\n\n\n//msg;
	return $dump =~ s/^\\(un)?restrict .*\n//mgr;
}

# Evaluates all guards, then runs the phases, with the rows in between if "rows" is set.
# Returns the number of steps that were needed, and the errors.
sub run_script
{
	my ($db, %options) = @_;
	my $call = script_call(%options);
	my $steps = $publisher->safe_psql(
		$db, qq{
		BEGIN READ ONLY;
		SELECT format('INSERT INTO step SELECT %s, %L, %L WHERE %s;', ordinal, phase, statement, guard)
		FROM $call});
	my $rows = $options{rows} ? dump_database($publisher, $db, '--data-only') : '';
	$rows =~ s/^SELECT pg_catalog\.set(val|_config)\(.*?\);$//msg;
	my $role = $options{role} ? "SET SESSION AUTHORIZATION $options{role};" : '';

	my (undef, $output, $errors) = $subscriber->psql(
		$db, qq{
		$role
		SET search_path = pg_catalog;
		SET check_function_bodies = off;
		SET session_replication_role = replica;
		SET client_min_messages = warning;
		CREATE TEMP TABLE step (ordinal int, phase text, statement text);
		$steps
		SELECT statement FROM step WHERE phase = 'define' ORDER BY ordinal \\gexec\n$rows
		SELECT statement FROM step WHERE phase IN ('index', 'finish') ORDER BY ordinal \\gexec
		SELECT count(*) FROM step WHERE phase <> 'undo';});
	my ($needed) = $output =~ /(\d+)\z/;
	return ($needed, $errors);
}

sub script_runs
{
	my ($name, $db, %options) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return is((run_script($db, %options))[1], '', "$name: the script runs");
}

sub dumps_match
{
	my ($name, $db, @options) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return is_deeply(
		[ split /\n/, dump_database($subscriber, $db, @options) ],
		[ split /\n/, dump_database($publisher, $db, @options) ],
		"$name: the dumps match");
}

sub relations
{
	my ($db) = @_;
	return $subscriber->safe_psql(
		$db, q{
		SELECT string_agg(relname, ' ' ORDER BY relname) FROM pg_class
		WHERE relnamespace = 'public'::regnamespace AND relkind NOT IN ('i', 'I')});
}

# Whole databases, with their rows and sequence values.
$subscriber->safe_psql('postgres', 'CREATE ROLE reader');
for my $db (qw(shop exotic))
{
	create_databases($db, slurp_file("$FindBin::RealBin/../schemas/$db.sql"));
	script_runs($db, $db, rows => 1);
	dumps_match($db, $db);
	is_deeply([ run_script($db) ], [ 0, '' ], "$db: a second run has nothing to do");
}
is($subscriber->safe_psql('exotic', 'TABLE outer_count'),
	'1', 'materialized views are refreshed in order');
is( $publisher->safe_psql(
		'shop',
		'SELECT string_agg(DISTINCT phase, $$,$$) FROM '
		  . script_call()
		  . q{ WHERE object ~ 'view'}),
	'finish',
	'views wait for the last phase');

$publisher->safe_psql(
	'exotic', q{
	CREATE TABLE reading_4 PARTITION OF reading FOR VALUES IN (7) PARTITION BY LIST (id);
	CREATE TABLE reading_4a PARTITION OF reading_4 DEFAULT;
	ALTER INDEX reading_4a_value_idx RENAME TO renamed;
	CREATE TABLE cat () INHERITS (pet);
	CREATE TABLE label (thing bigint REFERENCES things, feeling mood)});
script_runs('tables that join later', 'exotic');
dumps_match('tables that join later', 'exotic', '--schema-only');

$subscriber->safe_psql('postgres', $_) for 'DROP DATABASE exotic', 'CREATE DATABASE exotic';
script_runs('for the oldest subscriber', 'exotic', version => 150000, rows => 1);

# Parts of a database.
$subscriber->safe_psql('postgres', $_) for 'DROP DATABASE shop', 'CREATE DATABASE shop';
script_runs('listed tables', 'shop', tables => 'tool, rental, payment_2024_01');
is( relations('shop'),
	'payment payment_2024_01 payment_payment_id_seq rental rental_rental_id_seq tool tool_tool_id_seq',
	'listed tables bring only what they need');
is($subscriber->safe_psql('shop', q{SELECT conname FROM pg_constraint WHERE contype = 'f'}),
	'rental_tool_id_fkey', 'a foreign key needs both ends whole');
script_runs('the remaining tables', 'shop');
dumps_match('the remaining tables', 'shop', '--schema-only');

create_databases(
	'partial', q{
	CREATE SCHEMA private;
	CREATE TABLE private.hidden (id int);
	CREATE TABLE shown (id int);
	CREATE UNLOGGED TABLE scratch (id serial);
	CREATE VIEW of_shown AS TABLE shown;
	CREATE VIEW of_hidden AS SELECT count(*) FROM private.hidden;
	CREATE VIEW of_view AS TABLE of_hidden;
	CREATE VIEW of_scratch AS TABLE scratch;
	CREATE TYPE shell;
	CREATE OPERATOR CLASS own_ops FOR TYPE int USING hash AS OPERATOR 1 =, FUNCTION 1 hashint4(int);
	CREATE TABLE empty (id int) PARTITION BY HASH (id own_ops);
	CREATE TABLE private.needy (id int);
	CREATE INDEX needy_id ON private.needy USING hash (id own_ops);
	CREATE TABLE twice (id int);
	INSERT INTO twice VALUES (1), (1)});
$publisher->psql('partial', 'CREATE UNIQUE INDEX CONCURRENTLY invalid ON twice (id)');
script_runs(
	'one schema', 'partial',
	tables => 'shown, twice',
	schemas => q{ARRAY['public'::regnamespace::oid]});
is(relations('partial'), 'of_shown shown twice', 'what cannot work is left out');
is($subscriber->safe_psql('partial', q{SELECT to_regclass('invalid')}),
	'', 'as is an invalid index');

my (undef, undef, $refusal) = $publisher->psql('partial',
	"\\set VERBOSITY verbose\nSELECT * FROM " . script_call(tables => 'private.needy'));
like(
	$refusal,
	qr/0A000: cannot create operator class public\.own_ops.*index private\.needy_id.*HINT/s,
	'an unsupported object that a table needs is refused by name');

# A subscriber role that is no superuser.
create_databases(
	'rights', q{
	CREATE ROLE alice;
	CREATE ROLE absent;
	CREATE TYPE colour AS ENUM ('red');
	CREATE TABLE diary (id serial PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY, ink colour);
	CREATE FUNCTION peek(colour) RETURNS bigint SECURITY DEFINER RETURN (SELECT count(*) FROM diary);
	ALTER TYPE colour OWNER TO alice;
	ALTER TABLE diary OWNER TO alice, ENABLE ROW LEVEL SECURITY;
	ALTER FUNCTION peek OWNER TO alice;
	REVOKE ALL ON FUNCTION peek FROM PUBLIC;
	GRANT SELECT ON diary TO reader, absent;
	CREATE POLICY for_both ON diary TO reader, absent USING (true);
	CREATE POLICY for_absent ON diary TO absent USING (true);
	CREATE TABLE of_superuser (id int)});
$subscriber->safe_psql(
	'rights', q{
	CREATE ROLE agent;
	GRANT CREATE ON DATABASE rights TO agent;
	GRANT CREATE ON SCHEMA public TO agent;
	GRANT SET ON PARAMETER session_replication_role TO agent});
like(
	(run_script('rights', role => 'agent'))[1],
	qr/role "alice" does not exist on the subscriber.*HINT:.*CREATE ROLE alice/s,
	'an owner that cannot be created is named');

$subscriber->safe_psql('rights', 'CREATE ROLE alice');
like(
	(run_script('rights', role => 'agent'))[1],
	qr/role "agent" cannot act as role "alice".*HINT:.*GRANT alice TO agent/s,
	'as is one of which the role is no member');

$subscriber->safe_psql('rights', 'DROP ROLE alice; ALTER ROLE agent CREATEROLE');
script_runs('without superuser', 'rights', role => 'agent');
is( $subscriber->safe_psql(
		'rights', q{
		SELECT tablename, tableowner FROM pg_tables WHERE schemaname = 'public' ORDER BY 1;
		SELECT proowner::regrole, proacl FROM pg_proc WHERE proname = 'peek';
		SELECT policyname, roles FROM pg_policies;
		SELECT has_table_privilege('reader', 'diary', 'SELECT'), to_regrole('absent');
		SELECT rolcanlogin, has_schema_privilege(oid, 'public', 'CREATE') FROM pg_roles
		WHERE rolname = 'alice'}),
	join("\n",
		'diary|alice', 'of_superuser|agent', 'alice|{alice=X/alice}',
		'for_both|{reader}', 't|', 'f|f'),
	'owners are kept and nobody gains a right');

done_testing();
