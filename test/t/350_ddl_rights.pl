# Whatever happens to roles, policies and privileges, the subscriber is no more open than the publisher.
use strict;
use warnings FATAL => 'all';

use Replicate::Schema;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

$_->safe_psql('postgres', 'CREATE ROLE alice; CREATE ROLE bob; CREATE ROLE carol; CREATE ROLE own')
  for $publisher, $subscriber;
$publisher->safe_psql('postgres', 'CREATE ROLE temps ROLE alice; CREATE ROLE hr CREATEROLE');

my ($pub, $sub) = database_pair(
	$publisher, $subscriber, 'policies', q{
	CREATE TABLE banned AS SELECT 1 AS id;
	CREATE TABLE grouped (id int PRIMARY KEY); CREATE TABLE listed (id int PRIMARY KEY);
	CREATE TABLE altered (id int PRIMARY KEY); CREATE TABLE narrowed (id int PRIMARY KEY, secret bool);
	CREATE TABLE passed (id int PRIMARY KEY);
	SELECT format('INSERT INTO %1$s VALUES (1), (2); ALTER TABLE %1$s ENABLE ROW LEVEL SECURITY;
	               CREATE POLICY open ON %1$s USING (true); GRANT SELECT ON %1$s TO alice WITH GRANT OPTION', t)
	  FROM unnest('{grouped, listed, altered, narrowed, passed}'::text[]) t \gexec
	UPDATE narrowed SET secret = id = 1;
	CREATE POLICY few ON grouped AS RESTRICTIVE TO temps, bob USING (id = 2);
	CREATE POLICY few ON listed AS RESTRICTIVE USING (id NOT IN (TABLE banned));
	CREATE POLICY few ON narrowed AS RESTRICTIVE USING (NOT secret);
	GRANT SELECT ON banned TO alice;
	SET ROLE alice; GRANT SELECT ON passed TO bob, carol});
$pub->call('create_publication', 'p', '{grouped, listed, altered, narrowed, passed}');
$pub->subscribe($sub);

# The rows of a table that a role sees on the subscriber, once that has caught up
sub visible
{
	my ($role, $table) = @_;

	$pub->sync;
	return 'denied' if $sub->sql("SELECT has_table_privilege('$role', '$table', 'SELECT')") eq 'f';
	return $sub->sql("SET ROLE $role; SELECT string_agg(id::text, ' ' ORDER BY id) FROM $table");
}

is(visible('alice', 'grouped'), '2',
	'a restrictive policy holds for the members of a missing role');
is(visible('alice', 'listed'), '', 'a policy that reads an unpublished table lets nothing pass');
$pub->sql('ALTER POLICY open ON altered TO alice, temps USING (id = 2)');
is(visible('alice', 'altered'), '2', 'a policy is tightened although it names a missing role');
$pub->sql('ALTER POLICY open ON altered USING (id NOT IN (TABLE banned))');
is(visible('alice', 'altered'), '', 'or comes to read an unpublished table');
$sub->sql('INSERT INTO banned VALUES (1)');
is(visible('alice', $_), '2', "once that is filled, the policy of $_ works") for qw(listed altered);

is(visible('bob', 'passed'), '1 2', 'a privilege that was passed on is copied');
$pub->sql('SET ROLE alice; REVOKE SELECT ON passed FROM bob');
is(visible('bob', 'passed'), 'denied', 'its grantor can revoke it');
$pub->sql('REVOKE GRANT OPTION FOR SELECT ON passed FROM alice CASCADE');
is(visible('carol', 'passed'), 'denied', 'and it goes with the grant option');

$pub->sql("SELECT replicate.alter_article('p', 'narrowed', columns => '{id}')");
is(visible('alice', 'narrowed'),
	'denied', 'a table that loses its policy to a column list is closed');
$pub->sql('DROP EXTENSION replicate');

($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'roles', q{
	CREATE SCHEMA app AUTHORIZATION own;
	GRANT USAGE ON SCHEMA app TO alice, bob;
	SET ROLE own; SET search_path = app;
	CREATE TYPE mood AS ENUM ('ok');
	CREATE TYPE pair AS (a int);
	CREATE SEQUENCE early;
	CREATE TABLE t (id serial PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY, m mood CHECK (m = 'ok'));
	ALTER SEQUENCE early OWNED BY t.id;
	CREATE TABLE part (id int) PARTITION BY LIST (id); CREATE TABLE part_0 PARTITION OF part DEFAULT;
	CREATE STATISTICS stats ON id, n FROM t;
	CREATE VIEW v AS TABLE t;
	CREATE FUNCTION f() RETURNS int SECURITY DEFINER RETURN 1;
	GRANT SELECT ON v TO alice, bob; GRANT UPDATE (m) ON t TO alice; GRANT EXECUTE ON FUNCTION f TO alice;
	CREATE POLICY shared ON t TO alice, bob USING (true); CREATE POLICY hers ON t TO alice USING (true)}
);
$sub->sql(
	'CREATE VIEW local AS SELECT 1; ALTER VIEW local OWNER TO own; GRANT SELECT ON local TO alice');

my $writes = "ALTER TABLE app.t ADD CHECK (id > 0); INSERT INTO app.t (m) VALUES ('ok')";

$pub->sql("REASSIGN OWNED BY own TO carol; SET ROLE carol; $writes");
mirrors($pub, $sub, 'REASSIGN OWNED', '--schema=app');
$pub->sql('DROP OWNED BY alice');
mirrors($pub, $sub, 'DROP OWNED', '--schema=app');
is( $sub->sql(
		"SELECT relowner::regrole, has_table_privilege('alice', oid, 'SELECT') FROM pg_class
               WHERE relname = 'local'"),
	'own|t',
	"both spare the subscriber's own objects");

$pub->sql(
	"ALTER ROLE carol RENAME TO \"Caro l\"; SET ROLE \"Caro l\"; $writes; RESET ROLE;
           ALTER ROLE own RENAME TO unrelated");
mirrors($pub, $sub, 'an owner is renamed', '--schema=app');
is($sub->sql("SELECT to_regrole('carol'), to_regrole('own')"),
	'|own', 'but no role that has nothing published');

for my $case (
	[ 'by a lesser role', 'roles', 'bob', 'rob', 'SET ROLE hr;' ],
	[ 'in another database', 'postgres', 'rob', 'bert', '' ])
{
	my ($how, $database, $old, $new, $login) = @$case;
	my $rename = "ALTER ROLE $old RENAME TO $new";

	$publisher->safe_psql($database, "GRANT $old TO hr WITH ADMIN OPTION; $login $rename");
	$pub->sql("REVOKE ALL ON app.v FROM $new; GRANT SELECT ON app.t TO $new");
	stops_with($pub, qr/role "$old" has been renamed to "$new"/, "a rename $how");
	like($pub->status('hint'), qr/$rename/, 'which is the statement');
	$sub->sql($rename);
	$pub->call('resume_subscription', 's');
	mirrors($pub, $sub, 'once that is run, what follows finds the role', '--schema=app');
}

$pub->sql('DROP EXTENSION replicate');

$_->safe_psql('postgres', 'CREATE ROLE lead; CREATE ROLE clerk; CREATE ROLE analyst')
  for $publisher, $subscriber;
for my $kind (qw(transactional snapshot))
{
	($pub, $sub) = database_pair(
		$publisher, $subscriber, "missed_$kind", q{
		CREATE TABLE wide (id int PRIMARY KEY, note text);
		CREATE TABLE open (id int PRIMARY KEY); CREATE TABLE ruled (id int PRIMARY KEY);
		CREATE FUNCTION f(int) RETURNS int RETURN 1;
		CREATE TYPE mood AS ENUM (); CREATE SEQUENCE counter; CREATE SCHEMA app;
		GRANT SELECT, UPDATE (note), DELETE ON wide TO lead WITH GRANT OPTION;
		GRANT ALL ON counter TO lead; GRANT ALL ON SCHEMA app TO lead;
		ALTER TABLE ruled ENABLE ROW LEVEL SECURITY;
		CREATE POLICY a ON ruled USING (true); CREATE POLICY b ON ruled USING (true);
		CREATE POLICY c ON ruled USING (true);
		SET ROLE lead; GRANT SELECT, DELETE ON wide TO clerk});
	$pub->publish(kind => $kind);
	$pub->subscribe($sub);
	$pub->sync;
	$sub->sql('GRANT SELECT ON wide TO analyst');

	$pub->pause_subscription;
	$pub->sql(
		q{REVOKE UPDATE ON wide FROM lead; REVOKE GRANT OPTION FOR DELETE ON wide FROM lead CASCADE;
		REVOKE ALL ON FUNCTION f FROM PUBLIC; REVOKE ALL ON TYPE mood FROM PUBLIC;
		REVOKE UPDATE ON counter FROM lead; REVOKE CREATE ON SCHEMA app FROM lead;
		ALTER TABLE open ENABLE ROW LEVEL SECURITY, ADD n int; CREATE POLICY new ON open USING (n = f(1));
		DROP POLICY a ON ruled; ALTER POLICY b ON ruled RENAME TO d; ALTER POLICY c ON ruled USING (id > 1);
		CREATE TABLE late (id int PRIMARY KEY); CREATE POLICY new ON late USING (false);
		ALTER TABLE late ENABLE ROW LEVEL SECURITY;
		SET ROLE lead; REVOKE SELECT ON wide FROM clerk});
	$pub->call('reinitialize', 's') if $kind ne 'snapshot';
	$pub->call('resume_subscription', 's');
	$pub->call('synchronize', 's') if $kind eq 'snapshot';
	$pub->sync;
	is( $sub->sql(
			"SELECT has_table_privilege('analyst', 'wide', 'SELECT'); REVOKE ALL ON wide FROM analyst"
		),
		't',
		"$kind: the subscriber's own grant stays");
	mirrors($pub, $sub, "$kind: access that was withdrawn without the DDL arriving");
}

done_testing();
