# Comparing and mending where schemas disagree, rights are short, or others want the same locks.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils qw(slurp_file);
use Replicate::Drift;
use Replicate::Test;
use Test::More;
use Time::HiRes qw(time);

my $publisher = start_publisher();
my $subscriber = start_subscriber();

# The subscriber's tables are not quite the publisher's.
my ($pub, $sub) = database_pair(
	$publisher, $subscriber, 'unlike', q{
	CREATE TABLE null_int (id int PRIMARY KEY);
	CREATE TABLE null_text (id text PRIMARY KEY);
	CREATE TABLE wide (id int PRIMARY KEY);
	CREATE TABLE collated (word text);
	CREATE TABLE shouted (word text);
	CREATE TABLE computed (id int PRIMARY KEY, n int, times int GENERATED ALWAYS AS (n * 2) STORED);
	INSERT INTO null_int SELECT generate_series(1, 100);
	INSERT INTO null_text VALUES ('a');
	INSERT INTO wide VALUES (1);
	INSERT INTO collated VALUES ('a'), ('Z'), ('z');
	INSERT INTO shouted SELECT 'x' || g FROM generate_series(1, 30) g;
	INSERT INTO computed VALUES (1, 1);
});
my $has_icu = $sub->sql("SELECT count(*) FROM pg_collation WHERE collname = 'und-x-icu'");
$sub->sql('CREATE TABLE collated (word text COLLATE "und-x-icu")') if $has_icu;
$sub->sql(
	'CREATE TABLE null_int (id int UNIQUE);
	 CREATE TABLE null_text (id text UNIQUE);
	 CREATE TABLE wide (id bigint PRIMARY KEY);
	 CREATE TABLE computed (id int PRIMARY KEY, n int, times int GENERATED ALWAYS AS (n * 3) STORED)'
);
$pub->publish;
$pub->subscribe($sub);
$pub->sync;

for my $table (qw(null_int null_text))
{
	$sub->sql("INSERT INTO $table VALUES (NULL)");
	is(drift($pub, "'{$table}'"), "$table 0 1 0", "$table: a row with a null key is extra");
	fails_with(
		$pub,
		resync_call("'{$table}'"),
		qr/$table has a row without a key/,
		qr/"id" is null/,
		"$table: resync names it");
}

$sub->sql('INSERT INTO wide VALUES (5000000000)');
is(drift($pub, "'{wide}'"), 'wide 0 1 0', "a key beyond the publisher's type is extra");

SKIP:
{
	skip 'the server has no ICU', 4 unless $has_icu;
	my $before = $sub->contents;

	for my $condition ("word > 'b'", "word < 'b'")
	{
		is(resync($pub, "'{collated}'", "condition => \$\$$condition\$\$"),
			'', "$condition: equal keyless tables under two collations need no mending");
		is_deeply($sub->contents, $before, "$condition: and get none");
	}
}

$sub->sql(
	q{DELETE FROM shouted;
	  CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql
	      AS 'BEGIN NEW.word := upper(NEW.word); RETURN NEW; END';
	  CREATE TRIGGER shout BEFORE INSERT ON shouted FOR EACH ROW EXECUTE FUNCTION shout();
	  ALTER TABLE shouted ENABLE ALWAYS TRIGGER shout});
is(drift($pub, "'{computed,shouted}'"), 'computed 0 0 1, shouted 30 0 0', 'two tables differ');
my $drift = $pub->status('drift');
for my $table (qw(shouted computed))
{
	my $versions = "SELECT ctid, xmin, * FROM $table";
	my $before = $sub->sql($versions);

	fails_with(
		$pub,
		resync_call("'{$table}'", 'batch_size => 10'),
		qr/$table still differ/,
		qr/trigger, rule or generated column/,
		"$table: rows that come out different fail the resync");
	is($sub->sql($versions), $before, "$table: nothing is written");
}
is($pub->status('drift'), $drift, 'and the drift stays');

# A condition runs nothing that its caller could not.
my $code = q{
	CREATE FUNCTION tell(int) RETURNS bool LANGUAGE plpgsql
	    AS 'BEGIN RAISE WARNING ''checked as %'', current_user; RETURN true; END';
	CREATE DOMAIN told AS int CHECK (public.tell(VALUE));
	CREATE FUNCTION secret(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1 * 7; END';
	REVOKE ALL ON FUNCTION secret FROM PUBLIC;
};
$pub->sql($code);
$pub->sql(
	'CREATE ROLE auditor;
	 GRANT SELECT ON null_int TO auditor;
	 GRANT EXECUTE ON FUNCTION replicate.validate TO auditor');

sub auditor_error
{
	my ($condition) = @_;
	return $pub->error('SET SESSION AUTHORIZATION auditor; '
		  . drift_call("'{null_int}'", "condition => \$\$$condition\$\$"));
}

is(auditor_error('id = 2'), '', 'a role that is no superuser can use a condition');
my $refusal = auditor_error("CASE WHEN id > 0 THEN '{1}'::told[] END IS NOT NULL");
like($refusal, qr/ERROR: +permission denied/, 'but not a literal that runs the checks of a domain');
unlike($refusal, qr/checked as (?!auditor)/, 'which run as nobody else');
like(
	auditor_error('secret(id) = 14'),
	qr/permission denied for function secret/,
	'nor a function that it may not execute');

# Locks.
($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'locked', q{
	CREATE TABLE item (id int PRIMARY KEY, note text);
	CREATE TABLE other (id int PRIMARY KEY);
	INSERT INTO item VALUES (1, 'one'), (2, 'two'), (3, 'three');
	CREATE FUNCTION error_of(statement text) RETURNS text LANGUAGE plpgsql
	    AS 'BEGIN EXECUTE statement; RETURN ''none''; EXCEPTION WHEN OTHERS THEN RETURN SQLERRM; END';
}, on_conflict => 'stop');

is( $pub->sql(
		"BEGIN;
		 SELECT count(*) FROM replicate.validate('s');
		 SELECT count(*) FROM pg_locks
		  WHERE pid = pg_backend_pid() AND relation IN ('item'::regclass, 'other'::regclass)"),
	"2\n0",
	'a validation keeps no lock on the tables that it is done with');

# Returns a session for which the first of a resync's three batches waits.
sub damage_and_hold
{
	$sub->sql("UPDATE item SET note = 'local'");
	return $sub->session('BEGIN; SELECT FROM item FOR UPDATE');
}

my $row_by_row = 'error_of($$' . resync_call("'{item}'", 'batch_size => 1') . '$$)';
my $rows = damage_and_hold();
my ($result) = in_background($pub, $row_by_row);
$sub->blocked_pid;
my $ddl = $sub->start_sql('ALTER TABLE item ADD COLUMN own int');
$sub->wait_for(
	"SELECT count(*) > 0 FROM pg_locks WHERE relation = 'item'::regclass AND NOT granted");
$rows->quit;
like($result->(), qr/altered on the subscriber/, 'DDL on the subscriber ends a resync');
ok($ddl->finish, 'the DDL goes through');
$sub->sql('ALTER TABLE item DROP own');
is(resync($pub), 'item 0 0 2', 'and the batch before it is kept');

$rows = damage_and_hold();
($result) = in_background($pub, $row_by_row);
$sub->blocked_pid;
my $delivery = $sub->session('BEGIN; LOCK other');
$pub->sql('INSERT INTO other VALUES (1)');
$ddl = $pub->start_sql('ALTER TABLE item ALTER note SET NOT NULL');
$pub->blocked_pid;
my $start = time;
$rows->quit;
like(
	$result->(),
	qr/canceling the comparison/,
	'a comparison that waits for the subscriber gives way to DDL on the publisher');
cmp_ok(time - $start, '>=', 5, 'but not within 5 s');
ok($ddl->finish, 'the DDL goes through while the subscriber is still behind');
$delivery->quit;
resync($pub);
is_mended($pub, $sub, 'and the next resync does the rest');

# A stopped subscription.
$sub->sql('DELETE FROM item WHERE id <= 2');
$pub->sql("UPDATE item SET note = 'newer' WHERE id = 1");
$pub->wait_for_state('stopped');
is(resync($pub), 'item 2 0 0', 'a resync counts what it repairs in the backlog with what it mends');
$pub->wait_for_state('replicating');
is_deeply($sub->contents, $pub->contents, 'and restarts the subscription');

# All subscribers are checked before the first is mended.
my $twin = Replicate::Database->create($subscriber, 'twin');
$pub->subscribe($twin, name => 'twin');
$pub->sync('twin');
$twin->sql('ALTER TABLE item DROP note');
$sub->sql('DELETE FROM item WHERE id = 3');
fails_with($pub, 'SELECT * FROM replicate.resync(NULL)',
	qr/note/, qr/\S/, 'a column that the last subscriber lacks fails a resync of all');
is($sub->sql('SELECT count(*) FROM item'), 2, 'before the first is changed');

# An agent that keeps failing. A slow machine only makes the bound easier to meet.
my $offset = -s $subscriber->logfile;
$start = time;
$subscriber->safe_psql(
	'postgres',
	"ALTER DATABASE locked ALLOW_CONNECTIONS false;
	 SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'locked'");
$pub->sql('INSERT INTO other VALUES (2)');
my $attempts = wait_until(
	'the agent to try again and again',
	sub {
		my $count = () =
		  slurp_file($subscriber->logfile, $offset) =~ /"locked" is not currently accepting/g;
		return $count >= 6 && $count;
	});
my $elapsed = time - $start;
note "$attempts attempts in $elapsed s";
cmp_ok($attempts, '<=', 3 + 4 * $elapsed, 'the restarts of a failing agent back off');

done_testing();
