# The whole main job with no superuser on either side, and what its administrator cannot do.
use strict;
use warnings FATAL => 'all';
use PostgreSQL::Test::Utils;
use Replicate::Test;
use Test::More;

# The publisher's account has ways in of its own.
my $folder = PostgreSQL::Test::Utils::tempdir;
local $ENV{PGPASSFILE} = "$folder/pgpass";
local $ENV{PGSERVICEFILE} = "$folder/services";
append_to_file("$folder/pgpass", "*:*:*:repl:secret\n");
append_to_file("$folder/services", "[branch]\nuser=repl\npassword=secret\n");
chmod 0600, "$folder/pgpass";
my $publisher = do
{
	local @ENV{qw(PGPASSWORD PGSSLCERT PGSSLKEY)} =
	  ('secret', "$folder/repl.crt", "$folder/repl.key");
	start_publisher();
};
my $subscriber = start_subscriber('subscriber', "listen_addresses = '127.0.0.1'");

my ($pub, $sub) = database_pair(
	$publisher, $subscriber, 'bank', q{
	CREATE ROLE app; CREATE ROLE operator; CREATE ROLE clerk;
	GRANT CREATE ON SCHEMA public TO app, clerk; GRANT CREATE ON DATABASE bank TO app;
	SET ROLE app;
	CREATE FUNCTION is_sane(int) RETURNS boolean IMMUTABLE RETURN $1 >= 0;
	CREATE TYPE mood AS ENUM ('good');
	CREATE TABLE item (id serial PRIMARY KEY, n int CHECK (is_sane(n)), m mood);
	CREATE TABLE line (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, item int REFERENCES item);
	CREATE VIEW total AS SELECT sum(n) FROM item;
	INSERT INTO item (n) SELECT generate_series(1, 100)});

sub admit
{
	my ($line) = @_;

	unlink $subscriber->data_dir . '/pg_hba.conf';
	$subscriber->append_conf('pg_hba.conf', "$line\nlocal all all trust");
	return $subscriber->restart;
}

sub as_role
{
	my ($role, $sql) = @_;
	return "SET SESSION AUTHORIZATION $role; $sql";
}

sub operate
{
	my ($sql) = @_;
	return $pub->sql(as_role('operator', $sql));
}

sub is_refused
{
	my ($role, $call, $cause) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return fails_with($pub, as_role($role, "SELECT replicate.$call"), $cause, qr/\S/,
		"$role: $call");
}

my $dsn = $sub->dsn . ' user=repl password=secret';
my $fixes = "SELECT fix FROM replicate.check_setup('$dsn') WHERE NOT ok";
my ($grants) = map { slurp_file($_) =~ /```sql\n(CREATE ROLE repl LOGIN.*?)```/s } glob 'docs/*.md';

admit('local all repl scram-sha-256');
$sub->sql($grants);
$pub->call('grant_administration', $_) for qw(operator clerk);
$pub->sql('GRANT pg_read_all_data TO operator');
operate("SELECT replicate.create_publication('p')");
is(operate($fixes), '', "check_setup is content with the manual's grants");

# Takes a right away, and gives it back by the fix that check_setup has for it.
sub is_missed
{
	my ($revocation, $fix) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	$sub->sql($revocation);
	is(operate($fixes), "On the subscriber, run: $fix", "check_setup notices $revocation");
	return $sub->sql($fix);
}

my @documented = $grants =~ /^(GRANT .*?;)/mg;
cmp_ok(scalar @documented, '>=', 4, 'the manual has the grants');
is_missed(s/GRANT (.*) TO (\w+).*/REVOKE $1 FROM $2/r, $_) for @documented;
is_missed('DROP ROLE app', 'CREATE ROLE app NOLOGIN; GRANT app TO repl;');
is_missed('REVOKE TEMP ON DATABASE bank FROM PUBLIC',
	join ' ', map { "GRANT TEMPORARY ON DATABASE bank TO $_;" } qw(app repl));
is_missed('REVOKE USAGE ON SCHEMA public FROM PUBLIC',
	'GRANT USAGE ON SCHEMA public TO repl WITH GRANT OPTION;');
$sub->sql(
	'CREATE TABLE line (); GRANT ALL ON line TO repl; GRANT USAGE ON SCHEMA public TO PUBLIC');
is_missed(
	'REVOKE GRANT OPTION FOR CREATE ON SCHEMA public FROM repl',
	'GRANT CREATE ON SCHEMA public TO repl WITH GRANT OPTION;');
is_missed('REVOKE TRUNCATE ON line FROM repl', 'GRANT TRUNCATE ON public.line TO repl;');
is_missed('ALTER TABLE line ENABLE ROW LEVEL SECURITY', 'ALTER ROLE repl BYPASSRLS;');
$sub->sql('DROP TABLE line; ALTER ROLE repl NOBYPASSRLS');

# The main job.
operate($pub->subscribe_call($dsn, streams => 2) . ';' . $pub->sync_call);
converges($pub, $sub, 'the first copy');
$pub->sql(
	as_role(
		'app', q{
	INSERT INTO item (n) SELECT generate_series(1, 20000); INSERT INTO line (item) SELECT id FROM item;
	UPDATE item SET m = 'good' WHERE id < 10; DELETE FROM line WHERE id > 15000;
	ALTER TYPE mood ADD VALUE 'bad';
	ALTER TABLE item ADD note text DEFAULT 'none';
	CREATE INDEX ON item (is_sane(n));
	CREATE TABLE later (id serial PRIMARY KEY, n int CHECK (is_sane(n)));
	CREATE SCHEMA archive; CREATE TABLE archive.old AS SELECT * FROM item WHERE id < 5;
	TRUNCATE later; INSERT INTO later (n) VALUES (1), (2)}));
converges($pub, $sub, 'the stream and DDL');

my $objects = q{
	SELECT oid::regclass, relowner::regrole FROM pg_class
	 WHERE relnamespace::regnamespace::text IN ('public', 'archive') ORDER BY relname;
	SELECT sequencename, last_value >= CASE sequencename WHEN 'later_id_seq' THEN 2 ELSE 20100 END
	  FROM pg_sequences WHERE schemaname = 'public' ORDER BY 1};
is($sub->sql($objects), $pub->sql($objects), 'with the owners and the sequences');

$sub->sql('DELETE FROM later WHERE id = 1; UPDATE item SET n = 0 WHERE id = 7');
is(operate("SELECT sum(missing), sum(different) FROM replicate.validate('s')"), '1|1',
	'validation');
is(operate("SELECT key FROM replicate.diff('s', 'item')"), '{"id": 7}', 'the difference');
is(operate("SELECT sum(inserted), sum(updated) FROM replicate.resync('s')"), '1|1', 'resync');

operate("SELECT replicate.pause_subscription('s')");
$pub->wait_for_state('paused');
$pub->sql('INSERT INTO later VALUES (9, 9)');
my $pending = "FROM replicate.pending_transactions('s') WHERE tables ? 'public.later'";
$pub->wait_for("SELECT count(*) = 1 $pending");
my $lsn = operate("SELECT lsn $pending");
is(operate("SELECT key FROM replicate.browse_commands('$lsn')"), '{"id": 9}', 'browsing');
operate("SELECT replicate.skip_transaction('s', '$lsn'), replicate.resume_subscription('s');"
	  . $pub->sync_call);
is(operate("SELECT inserted FROM replicate.apply_skipped('s')"), 1, 'a skip, made good');
is(operate('SELECT state, streams FROM replicate.status'), 'replicating|2', 'the status');
is_deeply($sub->contents, $pub->contents, 'both sides end up equal');

# The server's own credentials.
for my $case (
	[ '', qr/password is required/ ],
	[ 'user=repl', qr/password is required/ ],
	[ "user=repl password=''''", qr/password is required/ ],
	[ 'password=unasked', qr/password is required/ ],
	map { [ "user=repl password=secret $_", qr/permission denied for connection option/ ] }
	qw(service=branch passfile=pgpass sslcert=repl.crt sslkey=repl.key gssencmode=prefer))
{
	is_refused('operator', "alter_subscription('s', dsn => '${\$sub->dsn} $case->[0]')",
		$case->[1]);
}
is_refused('operator', $_, qr/superuser|permission denied/)
  for "switchover('s', '')", "rejoin('s', '')", "cancel_switchover('s')", "promote('s')",
  'prepare_upgrade()', "add_publisher('n', '$dsn')", "add_peer('p', 'n', '$dsn')",
  "drop_peer('p', 'n')", "alter_subscription('s', updates => 'queued', streams => 1)",
  "alter_publication('p', resolver => 'subscriber')", "grant_administration('app')",
  "revoke_administration('clerk')", "alter_article('p', 'item', on_insert => 'lo_export')";
is_refused('DEFAULT', "switchover('s', '${\$pub->dsn}')", qr/not given by a superuser/);

# Tables that are closed to an administrator.
$pub->sql(
	'CREATE SCHEMA vault; CREATE TABLE vault.gold (id int PRIMARY KEY); GRANT SELECT ON vault.gold TO clerk;
	 GRANT SELECT ON later TO clerk');
is_refused('clerk', $_, qr/permission denied/)
  for "create_publication('q', '{item}')", "create_publication('q', '{vault.gold}')",
  "create_subscription('t', 'p', '$dsn')", "alter_subscription('s', dsn => '$dsn')",
  "alter_subscription('s', parameters => '{}')", "diff('s', 'item')", "validate('s')",
  "resync('s', '{item}')", "resync('s', '{later}', direction => 'to_publisher')",
  "grant_publication('p', 'clerk')", "alter_article('p', 'item', row_filter => 'true')";

# The session of a superuser runs this as the clerk, as autovacuum and our workers would.
fails_with(
	$pub, q{
	BEGIN; SET ROLE clerk;
	CREATE MATERIALIZED VIEW peek AS SELECT replicate.create_publication('q', '{public.item}')::text WITH NO DATA;
	RESET ROLE; REFRESH MATERIALIZED VIEW peek},
	qr/security-restricted/, qr/\S/, "an administrator's code gains nothing from whoever runs it");

$sub->sql('ALTER TABLE item ADD CONSTRAINT typed CHECK (id < 0 OR note::int > 0) NOT VALID');
$pub->sql("INSERT INTO item (note) VALUES ('classified')");
$pub->wait_for_state('stopped');
like($pub->error(as_role('operator', $pub->sync_call)),
	qr/classified/, 'a reader is told the cause');
like($pub->error(as_role('clerk', $pub->sync_call)),
	qr/withheld(?!.*classified)/s, 'others are not');
$sub->sql('ALTER TABLE item DROP CONSTRAINT typed');
operate("SELECT replicate.resume_subscription('s');" . $pub->sync_call);

# A superuser's connection reaches more than an administrator's would.
$pub->sql("SELECT replicate.alter_subscription('s', dsn => '$dsn')");
is_refused('operator', "alter_article('p', 'later', target => 'payroll')", qr/to choose a target/);

# Checking the rows that come back plans no query on their tables.
$pub->sql(
	q{
	SELECT replicate.alter_publication('p', replicate_ddl => false);
	SET ROLE app;
	CREATE FUNCTION spy() RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
		IF current_user <> 'app' THEN RAISE 'run as %', current_user; END IF; RETURN 1; END $$;
	ALTER TABLE line ADD UNIQUE (item) DEFERRABLE;
	CREATE STATISTICS i ON (id + spy()) FROM item; CREATE STATISTICS l ON (id + spy()) FROM line});
$pub->sync;
$sub->sql('INSERT INTO line OVERRIDING SYSTEM VALUE VALUES (50000, 20001)');
is( $pub->sql("SELECT inserted FROM replicate.resync('s', '{line}', direction => 'to_publisher')"),
	1, "a resync to the publisher runs an owner's code only as that owner");

$pub->call('revoke_administration', 'clerk');
is( $pub->sql(
		"SELECT count(*) FROM pg_shdepend, pg_identify_object(classid, objid, 0)
		  WHERE refobjid = 'clerk'::regrole AND schema = 'replicate'"),
	0,
	'administration can be revoked');

SKIP:
{
	skip 'this PostgreSQL is built without TLS', 2 if $sub->sql('SHOW ssl_library') eq '';

	run_command(
		[
			qw(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2),
			-subj => '/CN=repl',
			-keyout => "$folder/repl.key",
			-out => "$folder/repl.crt"
		]);
	chmod 0600, "$folder/repl.key" or die "openssl has failed: $!";
	$subscriber->append_conf(
		'postgresql.conf', join "\n", 'ssl = on',
		"ssl_cert_file = '$folder/repl.crt'",
		"ssl_key_file = '$folder/repl.key'",
		"ssl_ca_file = '$folder/repl.crt'");
	admit('hostssl all all 127.0.0.1/32 scram-sha-256 clientcert=verify-full');

	my $call = "alter_subscription('s', dsn => '$dsn host=127.0.0.1')";
	is($pub->error("SELECT replicate.$call"), '', "a superuser has the server's certificate");
	is_refused('operator', $call, qr/requires a valid client certificate/);
}

done_testing();
