# DDL reaches a subscriber once, and only where it concerns the subscriber's articles.
use strict;
use warnings FATAL => 'all';

use Replicate::Schema;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub);

sub migrate
{
	my ($sql, @subscriptions) = @_;

	$pub->sql($sql);
	$pub->sync($_) for @subscriptions ? @subscriptions : 's';
	return;
}

sub foreign_keys
{
	return $sub->sql(
		"SELECT string_agg(conname, ' ' ORDER BY conname) FROM pg_constraint
		  WHERE contype = 'f' AND connamespace <> 'replicate'::regnamespace");
}

sub has_no_differences
{
	my ($test_name, $subscription) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return is(
		$pub->sql(
			sprintf
			  "SELECT sum(missing + extra + different), (SELECT count(*) FROM replicate.conflicts)
			           FROM replicate.validate('%s')", $subscription // 's'),
		'0|0',
		$test_name);
}

note 'a list of tables';
($pub, $sub) = database_pair(
	$publisher, $subscriber, 'listed', q{
	CREATE TABLE shown (id int PRIMARY KEY);
	CREATE TABLE hidden (id int PRIMARY KEY);
	CREATE TABLE part (id int) PARTITION BY LIST (id);
	CREATE TABLE part_0 PARTITION OF part FOR VALUES IN (0);
	INSERT INTO shown VALUES (1); INSERT INTO hidden VALUES (1)});
$pub->call('create_publication', 'p', '{shown, part}');
$pub->subscribe($sub);
$pub->sync;

migrate(
	q{CREATE SCHEMA lib;
	CREATE TYPE lib.mood AS ENUM ('ok');
	CREATE FUNCTION lib.valid(int) RETURNS boolean IMMUTABLE RETURN $1 > 0;
	CREATE FUNCTION lib.stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN new; END';
	CREATE DOMAIN lib.amount AS int CHECK (lib.valid(VALUE));
	CREATE SEQUENCE lib.ticket;
	CREATE TABLE other (id int);
	CREATE VIEW of_shown AS TABLE shown;
	ALTER TABLE hidden ADD m lib.mood;
	CREATE INDEX ON hidden (m);
	ALTER TYPE lib.mood ADD VALUE 'glad';
	GRANT SELECT ON hidden, shown TO PUBLIC});
is(objects($sub), 'part part_0 shown', 'what the tables do not need stays behind');

migrate(
	q{ALTER TABLE shown ADD m lib.mood[] DEFAULT '{glad}', ADD a lib.amount,
		ADD n bigint DEFAULT nextval('lib.ticket'), ADD h int DEFAULT 1 REFERENCES hidden;
	CREATE TRIGGER stamp BEFORE INSERT ON shown FOR EACH ROW EXECUTE FUNCTION lib.stamp()});
is( objects($sub),
	'lib.amount lib.mood lib.stamp lib.ticket lib.valid part part_0 shown',
	'what they come to need arrives');
is(foreign_keys(), '', 'a foreign key to an unpublished table does not');

migrate(
	q{ALTER TYPE lib.mood ADD VALUE 'sad';
	CREATE OR REPLACE FUNCTION lib.valid(int) RETURNS boolean IMMUTABLE RETURN true;
	ALTER SCHEMA lib RENAME TO util;
	INSERT INTO shown VALUES (2, '{sad}', -1);
	ALTER TABLE shown RENAME CONSTRAINT shown_h_fkey TO to_hidden;
	COMMENT ON CONSTRAINT to_hidden ON shown IS 'absent there';
	ALTER TABLE shown VALIDATE CONSTRAINT to_hidden;
	ALTER TABLE shown DROP CONSTRAINT to_hidden;
	CREATE FUNCTION util.convert(text) RETURNS int IMMUTABLE RETURN length($1);
	CREATE CAST (text AS util.mood) WITH INOUT AS ASSIGNMENT;
	ALTER TABLE shown ADD t text DEFAULT 'ok';
	ALTER TABLE shown ALTER t DROP DEFAULT, ALTER t TYPE util.mood;
	ALTER TABLE shown ALTER h TYPE int USING util.convert(h::text)});
has_no_differences('and follows its own DDL from then on');

migrate(
	q{CREATE TABLE part_1 PARTITION OF part FOR VALUES IN (1);
	INSERT INTO part VALUES (1); INSERT INTO other VALUES (2);
	ALTER TABLE part ATTACH PARTITION other FOR VALUES IN (2);
	CREATE TABLE heir () INHERITS (shown);
	INSERT INTO heir (id) VALUES (3)});
is($sub->sql('SELECT sum(id) FROM part UNION ALL SELECT id FROM heir'),
	"3\n3", 'partitions and children join with their rows');

migrate(
	q{ALTER TABLE shown RENAME TO former; ALTER TABLE hidden RENAME TO shown;
	ALTER TABLE shown ADD secret text; UPDATE former SET n = 0});
has_no_differences('a table that trades names stays the published one');

$sub->sql('CREATE TABLE shown (id int)');
migrate('DROP TABLE shown, part; DROP SCHEMA util CASCADE');
is(objects($sub), 'former heir shown', "drops spare the subscriber's own table of the same name");
has_no_differences('and take the columns that depend on what they drop');
$pub->sql('DROP EXTENSION replicate');

note 'a schema';
($pub, $sub) = database_pair(
	$publisher, $subscriber, 'one_schema', q{
	CREATE SCHEMA app;
	CREATE TABLE app.a (id int PRIMARY KEY);
	CREATE VIEW app.leaving AS TABLE app.a;
	CREATE TABLE outside (id serial PRIMARY KEY, a int REFERENCES app.a);
	INSERT INTO outside DEFAULT VALUES});
$pub->sql("SELECT replicate.create_publication('p', schemas => '{app}')");
$pub->subscribe($sub);
$pub->sync;

migrate(
	q{CREATE TABLE app.b (a int REFERENCES app.a, o int REFERENCES outside);
	CREATE VIEW app.of_outside AS TABLE outside;
	CREATE VIEW app.of_view AS TABLE app.of_outside;
	COMMENT ON VIEW app.of_outside IS 'absent there';
	CREATE VIEW coming AS TABLE app.a;
	CREATE FUNCTION f() RETURNS int RETURN 1});
is(objects($sub), 'app.a app.b app.leaving', 'only what can work in the schema arrives');
is(foreign_keys(), 'b_a_fkey', 'with the foreign keys inside it');

migrate(
	'ALTER VIEW coming SET SCHEMA app; ALTER FUNCTION f SET SCHEMA app;
	ALTER TABLE outside SET SCHEMA app');
mirrors($pub, $sub, 'what moves in arrives, with all that waited for it');

migrate(
	'ALTER VIEW app.leaving SET SCHEMA public; ALTER TABLE app.b SET SCHEMA public;
	INSERT INTO b VALUES (NULL, 1); ALTER SCHEMA app RENAME TO shop; CREATE TABLE shop.c AS TABLE b');
mirrors($pub, $sub, 'what moves out stays published, as does a renamed schema');
$pub->sql('DROP EXTENSION replicate');

note 'two subscriptions into one database';
($pub, $sub) = database_pair(
	$publisher, $subscriber, 'shared', q{
	CREATE TYPE mood AS ENUM ('ok');
	CREATE TABLE a (id int PRIMARY KEY, m mood);
	CREATE TABLE b (id int PRIMARY KEY, m mood)});
for my $table (qw(a b))
{
	$pub->call('create_publication', $table, "{$table}");
	$pub->subscribe($sub, name => $table, publication => $table);
	$pub->sync($table);
}
my $migration = q{
	ALTER TYPE mood ADD VALUE 'v#';
	CREATE DOMAIN d# AS int CHECK (VALUE > 0);
	ALTER TABLE a ADD c# d#; ALTER TABLE b ADD c# d#;
	ALTER DOMAIN d# ADD CHECK (VALUE < 10);
	INSERT INTO a (id, m) VALUES (#, 'v#'); INSERT INTO b (id, m) VALUES (#, 'v#');};
migrate($migration =~ s/#/1/gr, qw(a b));
$pub->call('pause_subscription', 'b');
migrate($migration =~ s/#/2/gr, 'a');
migrate("SELECT replicate.resume_subscription('b')", 'b');
$pub->sql("SELECT replicate.create_publication('p', '{}')");
$pub->subscribe($sub);
mirrors($pub, $sub, 'DDL of a type that they share runs once');
$pub->sql('DROP EXTENSION replicate');

note 'temporary and unlogged objects, and replicate_ddl';
($pub, $sub) = replicated_pair($publisher, $subscriber, 'optional');
migrate(
	q{CREATE TEMP TABLE fleeting (id serial); CREATE INDEX ON fleeting (id);
	CREATE UNLOGGED TABLE scratch (id serial PRIMARY KEY); ALTER TABLE scratch ADD v text;
	CREATE UNLOGGED TABLE copied AS TABLE item; CREATE VIEW of_scratch AS TABLE scratch;
	ALTER TABLE scratch RENAME TO draft; ALTER SEQUENCE scratch_id_seq RESTART; DROP TABLE copied});
is(objects($sub), 'item', 'temporary and unlogged objects are left out');
fails_with($pub, 'ALTER TABLE item SET UNLOGGED',
	qr/unlogged/, qr/publications/, 'a published table stays logged');

migrate(
	"DROP TABLE draft CASCADE;
	SELECT replicate.alter_publication('p', replicate_ddl => false);
	CREATE VIEW unsent AS SELECT 1; CREATE INDEX unsent_index ON item (note)");
is($sub->sql("SELECT count(*) FROM pg_class WHERE relname ~ 'unsent'"),
	'0', 'replicate_ddl => false turns it off');
$pub->sql("ALTER TABLE item ADD n int; UPDATE item SET n = 1");
stops_with($pub, qr/no column n/, 'rows that need DDL which was not sent');
$sub->sql('ALTER TABLE item ADD n int');
migrate(
	"SELECT replicate.resume_subscription('s'), replicate.alter_publication('p', replicate_ddl => true);
	ALTER TABLE item ADD m int DEFAULT 2");
converges($pub, $sub, 'it can be turned on again');

note 'a column that only the subscriber has';
$sub->sql("ALTER TABLE item ADD own text; UPDATE item SET own = 'mine ' || id");
migrate(
	'ALTER TABLE item ADD r float8 DEFAULT random(), ALTER note TYPE text USING md5(random()::text)'
);
is( $sub->sql('SELECT id, note, r, own FROM item ORDER BY id'),
	$pub->sql("SELECT id, note, r, 'mine ' || id FROM item ORDER BY id"),
	"it survives a rewrite that ends with the publisher's values");

done_testing();
