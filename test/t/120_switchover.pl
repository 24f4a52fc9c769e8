# Planned changes of roles, and the fence that they leave.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Drift;
use Replicate::Roles;
use Replicate::Test;
use Test::More;

my $east = start_publisher(
	'east',
	'max_prepared_transactions = 2',
	'archive_mode = on',
	"archive_command = 'true'");
my $west = start_publisher('west');
my $plain = start_subscriber();

# Ten times back and forth, while clients write to both sides for all they are worth.
my ($pub, $sub) =
  replicated_pair($east, $west, 'ledger', $LEDGER . 'CREATE TABLE still AS SELECT 1');
my $third = Replicate::Database->create($plain, 'ledger');
$pub->subscribe($third, name => 'third', on_conflict => 'stop');
$pub->sync('third');
my @versions = map { row_versions($_, 'still') } $pub, $sub, $third;

# The subscriber has no fence before the first switchover.
my $writers = start_writers($pub, $pub);
for my $round (1 .. 10)
{
	wait_for_writes($writers);
	is(notices($pub, runbook('switchover', ny1 => $pub)), '', "switchover $round compares nothing");
	push @$writers, @{ start_writers($sub, $sub) } if $round == 1;
	($pub, $sub) = ($sub, $pub);
}
wait_for_writes($writers);
my ($committed, $errors) = stop_writers($writers);
is_deeply(lost_rows($pub, $committed), [], 'no committed row is lost');
is($errors, '25006', 'clients meet the fence, and no duplicate key');
is( $pub->sql(
		'SELECT count(*) = max(id), count(*) = (SELECT count(*) FROM line),
		        count(*) = (SELECT entries FROM total)
		   FROM entry'),
	't|t|t',
	'no sequence skips a value, and no transaction counts twice');
converges($pub, $sub, 'the former publisher is equal');
converges($pub, $third, 'so is the subscriber that was moved along', subscription => 'third');
is($sub->sql('SELECT count(*) FROM replicate.conflicts'), 0, 'nothing was repaired on the way');
is_deeply([ map { row_versions($_, 'still') } $pub, $sub, $third ],
	\@versions, 'nothing was copied');
is($pub->sql("SELECT on_conflict FROM replicate.subscriptions WHERE subscription = 'third'"),
	'stop', 'options move along');
is($sub->sql('SELECT count(*) FROM replicate.status'), 0,
	'the former publisher delivers to nobody');

# A subscriber that is behind is moved too.
$pub->sql("SELECT replicate.alter_subscription('third', apply_delay => '1 h')");
$pub->sql('DELETE FROM line WHERE id % 2 = 0');
like(notices($pub, runbook('switchover', ny1 => $pub)), qr/"third" was not level/, 'with a notice');
is($sub->sql("SELECT state FROM replicate.status WHERE subscription = 'third'"),
	'paused', 'its delay is not ended unasked');
$sub->sql("SELECT replicate.alter_subscription('third', apply_delay => '0')");
$sub->call('resume_subscription', 'third');
$sub->sync('third');
is_deeply($third->contents, $sub->contents, 'and is mended by the new publisher');
$_->sql('DROP EXTENSION replicate') for $pub, $sub;

# The fence.
($pub, $sub) = database_pair(
	$east, $west, 'fence', $LEDGER . q{
	CREATE TABLE part (id int PRIMARY KEY) PARTITION BY RANGE (id);
	CREATE TABLE part_1 PARTITION OF part DEFAULT;
	CREATE VIEW entries AS SELECT * FROM entry;
	CREATE PROCEDURE count_up() LANGUAGE sql AS 'UPDATE public.total SET entries = entries + 1';
	CREATE SEQUENCE down INCREMENT -1;
	CREATE SEQUENCE unused START 7;
	CREATE SCHEMA private;
	CREATE TABLE private.note (id int);
	CREATE ROLE application;
	GRANT ALL ON entry, private.note TO application;
	GRANT USAGE ON SCHEMA private TO application;
});
$pub->sql("SELECT replicate.create_publication('p', schemas => '{public}')");
$pub->sql("SELECT replicate.add_article('p', 'count_up', replicate_execution => true)");
$pub->subscribe($sub);
$pub->sync;
$pub->sql("SELECT nextval('down'), nextval('down'), nextval('entry_id_seq')");
$sub->sql("SELECT setval('entry_id_seq', 500), nextval('unused')");
$pub->sql(
	"SELECT replicate.alter_publication('p', sync_with_backup => true); DELETE FROM total WHERE id = 1"
);
my $early = $pub->session('PREPARE early AS DELETE FROM line; EXECUTE early');
like(
	notices($pub, runbook('switchover', ny1 => $pub)),
	qr/does not archive/,
	'a switchover does not wait for a full WAL file');
$sub->sql("SELECT replicate.alter_publication('p', sync_with_backup => false)");
$sub->sync;

is($sub->sql("SELECT nextval('down'), nextval('entry_id_seq'), nextval('unused')"),
	'-3|2|7', 'sequences are set exactly');
$early->query('SET client_min_messages = error; \set ON_ERROR_STOP off');
like($early->query('EXECUTE early; \echo :SQLSTATE'), qr/25006/,
	'an older session meets the fence');
$early->quit;
crash($east);
for my $write (
	'INSERT INTO entry DEFAULT VALUES',
	'SET ROLE application; DELETE FROM entry',
	'UPDATE entries SET tag = NULL',
	'INSERT INTO part VALUES (1)',
	'MERGE INTO total USING entry ON true WHEN MATCHED THEN DELETE',
	'WITH d AS (DELETE FROM line) SELECT',
	"COPY part FROM STDIN;\n1\n\\.",
	'TRUNCATE line',
	'CALL count_up()',
	'ALTER TABLE entry ADD extra int',
	'CREATE TABLE more (id int)',
	'DROP TABLE line')
{
	fails_with($pub, $write, qr/cannot .* here.*no longer the publisher of "p"/s,
		qr/publisher/, 'refused after a crash: ' . $write =~ s/\n.*//sr);
}
is( $pub->error(
		'SELECT FROM entry FOR UPDATE; VACUUM ANALYZE entry; CREATE TEMP TABLE t AS TABLE entry;
		 SET ROLE application; INSERT INTO private.note VALUES (1)'),
	'',
	'reads, and writes to other tables, go on');
$pub->sql('DROP SCHEMA private CASCADE');

$sub->sql(
	'INSERT INTO part VALUES (1); CALL count_up(); TRUNCATE line;
	 CREATE TABLE later (id serial PRIMARY KEY); INSERT INTO later DEFAULT VALUES');
converges($sub, $pub, 'rows, calls and DDL from the new publisher pass');
fails_with($pub, 'DELETE FROM later', qr/cannot write/, qr/publisher/, 'a new table is fenced too');
is($pub->sql(runbook('state')), 'p|replaced|', 'the fence is listed');
$sub->sql("SELECT replicate.drop_subscription('s')");
$pub->call('drop_publication', 'p');
ok(takes_writes($pub), 'it goes with the publication');
$_->sql('DROP EXTENSION replicate') for $pub, $sub;

# Schemas of all kinds, between two databases of one server.
for my $schema (qw(shop exotic))
{
	($pub, $sub) = map { Replicate::Database->create($east, "${schema}_$_") } qw(a b);
	$pub->sql(slurp_file("test/schemas/$schema.sql") . 'CREATE EXTENSION replicate');
	$pub->publish;
	$pub->subscribe($sub);
	$pub->sync;
	is( notices($pub, runbook('switchover', ny1 => $pub))
		  . notices($sub, runbook('switchover', ny1 => $sub)),
		'',
		"$schema: there and back");
	converges($pub, $sub, "$schema: both are equal");
	$_->sql('DROP EXTENSION replicate') for $pub, $sub;
}

# What cannot work is refused before any write is.
($pub, $sub) = replicated_pair($east, $west, 'refused', $LEDGER);
my $call = runbook('switchover', ny1 => $pub);
my $other = Replicate::Database->create($plain, 'refused');
$pub->subscribe($other, name => 'plain');
$pub->sync('plain');

fails_with($pub, $call =~ s/'s'/'plain'/r,
	qr/shared_preload_libraries/, qr/restart/, 'a plain subscriber');
fails_with(
	$pub,
	"BEGIN; SELECT txid_current(); $call",
	qr/has not written/,
	qr/by itself/, 'a written transaction');
fails_with($pub,
	"GRANT EXECUTE ON FUNCTION replicate.switchover TO application; SET ROLE application; $call",
	qr/superuser/, qr/\S/, 'an ordinary role');
fails_with(
	$pub, "SELECT replicate.switchover('s', NULL)",
	qr/null/, qr/this database/,
	'no way back');
fails_with(
	$pub,
	runbook('switchover', ny1 => $other),
	qr/does not lead to the publisher/,
	qr/Name/, 'a way that leads elsewhere');
fails_with(
	$pub,
	$call =~ s/dbname=refused/dbname=absent/r,
	qr/cannot be reached/,
	qr/Name/, 'a way that leads nowhere');

for my $case (
	[
		$pub, "SELECT replicate.pause_subscription('s')",
		qr/paused/, "SELECT replicate.resume_subscription('s')"
	],
	[
		$pub, "SELECT replicate.alter_subscription('s', apply_delay => '1 h')",
		qr/apply_delay/, "SELECT replicate.alter_subscription('s', apply_delay => '0')"
	],
	[
		$sub,
		'CREATE TABLE extra (id int)',
		qr/public.extra is only on the subscriber/,
		'DROP TABLE extra'
	],
	[ $sub, 'ALTER TABLE entry ADD extra int', qr/extra/, 'ALTER TABLE entry DROP extra' ],
	[
		$sub,
		"SELECT replicate.create_publication('p')",
		qr/"p" already exists/,
		"SELECT replicate.drop_publication('p')"
	],
	[
		$pub,
		"SELECT replicate.alter_article('p', 'total', row_filter => 'id > 0')",
		qr/total is filtered/,
		"SELECT replicate.alter_article('p', 'total', row_filter => '')"
	])
{
	my ($db, $obstacle, $cause, $removal) = @$case;

	$db->sql($obstacle);
	fails_with($pub, $call, $cause, qr/\S/, $obstacle);
	$db->sql($removal);
	$pub->sync;
}
$pub->sql("BEGIN; UPDATE total SET entries = 5; PREPARE TRANSACTION 'open'");
fails_with($pub, $call =~ s/\);/, '1 s');/r,
	qr/timed out/, qr/pg_prepared_xacts/, 'a prepared transaction');
$pub->sql("COMMIT PREPARED 'open'");
is($pub->sql("SELECT count(*) FROM replicate.history WHERE event = 'fenced'"),
	0, 'no write was refused');
is($sub->sql('SELECT count(*) FROM replicate.publications'), 0,
	'nothing is left on the subscriber');
converges($pub, $sub, 'and delivery goes on');

my $next = Replicate::Database->create($east, 'next');
$sub->publish;
$sub->subscribe($next);
$sub->sync;
fails_with(
	$sub,
	runbook('switchover', ny1 => $sub),
	qr/itself replicated to here/,
	qr/Drop/, 'the middle of a chain');

done_testing();
