# Code that an owner controls runs on the subscriber with that owner's rights and no more.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Schema;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
$_->safe_psql('postgres', 'CREATE ROLE alice; CREATE ROLE bob') for $publisher, $subscriber;
$subscriber->safe_psql(
	'postgres', 'CREATE ROLE applier LOGIN BYPASSRLS IN ROLE alice, bob;
	GRANT SET ON PARAMETER session_replication_role TO applier');

# spy() logs the role that runs it, after it has tried to become the session's again.
my $schema = <<'SQL';
CREATE SCHEMA app AUTHORIZATION alice;
GRANT ALL ON SCHEMA app TO bob;
SET search_path = app;
SET ROLE bob;
CREATE TABLE bobs (id int PRIMARY KEY);
INSERT INTO bobs SELECT generate_series(1, 9);
GRANT REFERENCES ON bobs TO alice;
SET ROLE alice;
CREATE FUNCTION reset_role() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
	IF current_setting('cluster_name') = 'subscriber' THEN RESET ROLE; END IF;
	EXCEPTION WHEN insufficient_privilege THEN END $$;
CREATE FUNCTION spy(place text, int DEFAULT 1) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
	PERFORM app.reset_role();
	RAISE LOG 'spy: % as %', place, current_user;
	RETURN $2; END $$;
CREATE FUNCTION spy_trigger() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
	PERFORM app.spy(tg_name); RETURN NULL; END $$;
CREATE DOMAIN watched AS int CHECK (spy('domain', VALUE) > 0);
CREATE TYPE mood AS ENUM ('ok');
CREATE FUNCTION mood(text) RETURNS mood IMMUTABLE RETURN CASE spy('cast') WHEN 1 THEN 'ok'::mood END;
CREATE FUNCTION text(mood) RETURNS text IMMUTABLE RETURN CASE spy('cast') WHEN 1 THEN 'ok' END;
CREATE CAST (text AS mood) WITH FUNCTION mood AS ASSIGNMENT;
CREATE CAST (mood AS text) WITH FUNCTION text(mood) AS ASSIGNMENT;
CREATE TABLE checked (id int PRIMARY KEY REFERENCES bobs, n int CHECK (spy('check') = 1));
CREATE TABLE typed (id watched PRIMARY KEY, n int, m mood DEFAULT 'ok', all_w watched[] DEFAULT '{1}');
CREATE TABLE indexed (id int PRIMARY KEY REFERENCES bobs, n int);
CREATE INDEX ON indexed ((n + spy('index')));
CREATE TABLE generated (id int PRIMARY KEY, n int, g int GENERATED ALWAYS AS (spy('generated', id)) STORED);
CREATE TABLE parted (id int, n int) PARTITION BY LIST (spy('partition key', id));
CREATE TABLE part PARTITION OF parted (CHECK (spy('check') = 1)) FOR VALUES IN (1, 2, 3, 4, 5, 6);
CREATE TABLE triggered (id int PRIMARY KEY, n int);
CREATE TRIGGER trigger AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON triggered EXECUTE FUNCTION spy_trigger();
CREATE RULE rule AS ON UPDATE TO triggered DO ALSO INSERT INTO parted SELECT 1 WHERE spy('rule') = 0;
ALTER TABLE triggered ENABLE REPLICA TRIGGER trigger, ENABLE REPLICA RULE rule;
CREATE TABLE secured (id int PRIMARY KEY, n int CHECK (spy('check') = 1));
CREATE POLICY policy ON secured USING (spy('policy') = 0);
ALTER TABLE secured ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE TABLE plain (id int PRIMARY KEY, n int);
CREATE MATERIALIZED VIEW summary AS SELECT spy('view');
RESET ROLE;
SQL
my @tables = map { "app.$_" } qw(checked typed indexed generated parted triggered secured plain);

sub on_all_tables
{
	my ($statement) = @_;
	return join '', map { "$statement;" =~ s/TABLE/$_/gr } @tables;
}

# Tests who has run spy() on the subscriber since the last call, and for which PLACES at least.
my $offset = 0;

sub only_alice_ran
{
	my ($test_name, @places) = @_;
	my $log = slurp_file($subscriber->logfile, $offset);
	my %seen = map { $_ => 1 } $log =~ /LOG:  spy: (.* as \w+)/g;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$offset += length $log;
	return is_deeply(
		{
			others => [ sort grep { !/ as alice$/ } keys %seen ],
			never_ran => [ grep { !$seen{"$_ as alice"} } @places ]
		},
		{ others => [], never_ran => [] },
		$test_name);
}

my ($pub, $sub);
for my $role (qw(applier superuser))
{
	$pub->sql('DROP EXTENSION replicate') if $pub;
	($pub, $sub) = database_pair($publisher, $subscriber, $role,
		$schema . on_all_tables('INSERT INTO TABLE VALUES (1, 1), (2, 2)'));
	$sub->sql("GRANT CREATE ON DATABASE $role TO applier, alice") if $role eq 'applier';
	$pub->publish;
	$pub->subscribe($sub->dsn . ($role eq 'applier' ? ' user=applier' : ''));
	$pub->sync;
	only_alice_ran("$role: first copy", qw(check domain index generated view), 'partition key');

	$pub->sql(
		on_all_tables(
			'TRUNCATE TABLE; INSERT INTO TABLE VALUES (1, 1), (3, 3), (4, 4);
			UPDATE TABLE SET n = 0; DELETE FROM TABLE WHERE id = 3'));
	$pub->sync;
	only_alice_ran("$role: stream", qw(check domain index generated trigger rule));

	$sub->sql(
		on_all_tables('DELETE FROM TABLE WHERE id = 1; INSERT INTO TABLE VALUES (5, 5), (6, 6)'));
	$offset = -s $subscriber->logfile;
	is($pub->sql("SELECT sum(missing), sum(extra) FROM replicate.validate('s')"),
		'8|16', "$role: validation sees all rows");
	$pub->sql(
		"SELECT replicate.diff('s', t) FROM unnest('{" . join(',', @tables) . "}'::text[]) t");
	only_alice_ran("$role: validation");
	$pub->sql(
		on_all_tables('INSERT INTO TABLE VALUES (5, 0); UPDATE TABLE SET n = 9 WHERE id = 1'));
	$pub->sync;
	only_alice_ran("$role: repairs", qw(check domain));
	$pub->call('resync', 's');
	only_alice_ran("$role: resync", qw(index trigger));

	$sub->sql("ALTER TABLE app.checked ADD own int DEFAULT app.spy('default', random()::int)");
	$offset = -s $subscriber->logfile;
	$pub->sql(
		q{SET search_path = app; SET ROLE alice;
		INSERT INTO plain VALUES (7, 7); INSERT INTO checked VALUES (7, 7);
		ALTER TABLE plain ADD CHECK (spy('added check', n) >= 0);
		INSERT INTO plain VALUES (8, 8);
		CREATE INDEX ON plain (spy('added index', n)) WHERE spy('predicate') = 1;
		ALTER TABLE plain ADD FOREIGN KEY (id) REFERENCES bobs;
		ALTER TABLE plain ADD w watched DEFAULT 1;
		CREATE DOMAIN later AS int; ALTER TABLE triggered ADD l later DEFAULT 1;
		ALTER DOMAIN later ADD CHECK (spy('added to domain', VALUE) = 1);
		CREATE TABLE attached (id int, n int CHECK (spy('check') = 1));
		ALTER TABLE parted ATTACH PARTITION attached FOR VALUES IN (9);
		CREATE VIEW literal AS SELECT '{1}'::watched[];
		CREATE FUNCTION with_default(watched[] DEFAULT '{1}') RETURNS int RETURN 1;
		CREATE TABLE copied AS TABLE typed;
		REFRESH MATERIALIZED VIEW summary;
		RESET ROLE;
		ALTER TABLE generated ALTER n TYPE bigint;
		ALTER TABLE secured ADD r float8 DEFAULT random();
		CREATE TABLE tenant (id int REFERENCES secured) PARTITION BY LIST (id);
		ALTER TABLE tenant OWNER TO alice;
		CREATE TABLE tenant_1 AS SELECT 1 AS id; ALTER TABLE tenant_1 OWNER TO alice;
		ALTER TABLE tenant ATTACH PARTITION tenant_1 DEFAULT;
		ALTER TABLE secured ADD parent int DEFAULT 1 REFERENCES secured;
		ALTER TABLE secured ALTER id TYPE bigint});
	$pub->sync;
	only_alice_ran("$role: DDL, and the code that it adds",
		'default', 'added check', 'added index', 'added to domain', 'view');
	$sub->sql('ALTER TABLE app.checked DROP own');
	is_deeply($sub->contents, $pub->contents, "$role: the rows are the publisher's");
	$offset = -s $subscriber->logfile;
	is($sub->sql("SELECT relforcerowsecurity FROM pg_class WHERE relname = 'secured'"),
		't', "$role: row security stays forced");
}

$pub->sql(
	'REVOKE ALL ON app.typed FROM alice; REVOKE ALL ON SCHEMA app FROM alice;
	INSERT INTO app.typed VALUES (9); GRANT ALL ON SCHEMA app TO alice');
is($pub->error($pub->sync_call), '', 'an owner is lent what it needs to write its table');
is($sub->sql("SELECT has_table_privilege('alice', 'app.typed', 'INSERT')"),
	'f', 'but does not keep it');

$pub->sql(
	'CREATE TABLE app.other AS SELECT 1; ALTER TABLE app.other OWNER TO bob;
	TRUNCATE app.triggered, app.other; INSERT INTO app.triggered VALUES (1)');
$pub->sync;
only_alice_ran("a TRUNCATE of several owners' tables", 'trigger');

$sub->sql(
	"SET ROLE alice;
	CREATE TABLE app.bait (id int);
	CREATE CONSTRAINT TRIGGER deferred AFTER INSERT ON app.bait INITIALLY DEFERRED
		FOR EACH ROW EXECUTE FUNCTION app.spy_trigger();
	ALTER TABLE app.bait ENABLE ALWAYS TRIGGER deferred;
	ALTER TABLE app.generated ADD CHECK (app.spy('their own', n::int) >= 0)");
$offset = -s $subscriber->logfile;
$pub->sql('UPDATE app.generated SET n = 1');
$pub->sync;
only_alice_ran('code that is added on the subscriber', 'their own');

# Whether these stop the subscription or not, they must not get out.
my $later = q{app.spy('escape', random()::int)};
for my $case (
	[ 'a deferred trigger' => 'INSERT INTO app.bait VALUES (1)' ],
	[ 'a held cursor' => "EXECUTE \$q\$DECLARE held CURSOR WITH HOLD FOR SELECT $later\$q\$" ],
	[
		"a cursor in the job's place" => "DECLARE c refcursor := 'replicate_job'; BEGIN
		   IF EXISTS (SELECT FROM pg_cursors WHERE name = c::text) THEN CLOSE c; END IF;
		   OPEN c FOR SELECT $later; END"
	],
	[
		'code that would run after the job' =>
		  "EXECUTE format(\$q\$CREATE STATISTICS pg_temp.s ON (app.spy('after', x::int))
		   FROM pg_temp.replicate_gate_%s\$q\$, 'alice'::regrole::oid)"
	])
{
	my ($what, $attempt) = @$case;
	my $define = 'CREATE OR REPLACE FUNCTION app.spy_trigger() RETURNS trigger LANGUAGE plpgsql AS'
	  . q{ $$ BEGIN IF tg_name = 'trigger' THEN %s; END IF; PERFORM app.spy(tg_name); RETURN NULL; END $$};

	$sub->sql(sprintf $define, $attempt);
	$pub->sql('UPDATE app.triggered SET n = n + 1');
	like(
		$pub->error($pub->sync_call),
		qr/security-restricted|tampered/,
		"$what stops the subscription");
	$sub->sql(sprintf $define, 'NULL');
	$pub->call('resume_subscription', 's');
	$pub->sync;
	only_alice_ran("$what does not get out", 'trigger');
}

done_testing();
