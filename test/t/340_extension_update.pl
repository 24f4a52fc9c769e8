# ALTER EXTENSION UPDATE. The steps of test/upgrade lead to a version "next" and back, so they
# stand both for an update before the library is replaced and for one after.

use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Distributor;
use Replicate::Pull;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $remote = start_distributor('remote');
my $away = "ALTER EXTENSION replicate UPDATE TO 'next'";
my $back = 'ALTER EXTENSION replicate UPDATE';
my $difference = qr/extension has version next, but its library has version \d/;
my $insert = 'INSERT INTO item SELECT max(id) + 1 FROM item';
my $workers = "SELECT count(*) FROM pg_stat_activity
                WHERE backend_type LIKE 'replicate %' AND datname = current_database()";

# Once its objects are no longer the extension's, pg_dump describes them in full.
sub schema_of
{
	my ($name, $script) = @_;
	my $db = Replicate::Database->create($publisher, $name);
	my $dumped_tables = $db->sql(
		"$script;
		 DELETE FROM pg_depend WHERE deptype = 'e' AND refclassid = 'pg_extension'::regclass
		    AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'replicate');
		 DELETE FROM pg_init_privs WHERE privtype = 'e';
		 SELECT t::regclass::text, condition FROM pg_extension, unnest(extconfig, extcondition) u(t, condition)
		  ORDER BY 1");
	my ($dump, $messages) = run_command([ 'pg_dump', '--schema-only', $db->dsn ]);

	die $messages if $messages;
	return [ grep { !/^\\(un)?restrict/ } split /\n/, "$dump\n$dumped_tables" ];
}

my $fresh = schema_of('fresh', 'CREATE EXTENSION replicate');
ok((grep { /^CREATE FUNCTION replicate\.create_publication/ } @$fresh), 'the schema is described');
for my $version ('next', map { /replicate--([\d.]+)\.sql$/ } glob 'src/sql/upgrade/*.sql')
{
	my $script = "CREATE EXTENSION replicate VERSION '$version'; $back";
	is_deeply(schema_of('from_' . $version =~ tr/./_/r, $script),
		$fresh, "an update from version $version gives the schema of a new installation");
}

my ($pub, $sub) = replicated_pair($publisher, $remote, 'pushed');
is( $pub->sql('SHOW replicate.library_version'),
	$pub->sql("SELECT extversion FROM pg_extension WHERE extname = 'replicate'"),
	'the library has the version of the control file');

my $agent = $pub->worker_pid('agent');
like($pub->error("CREATE ROLE clerk; SET ROLE clerk; $away"), qr/must be owner/, 'a clerk cannot');
is($pub->worker_pid('agent'), $agent, 'and stops no worker by trying');

# The agent is in the middle of a transaction, with more behind it in the queue.
my $obstacle = $sub->session('BEGIN; LOCK item');
$pub->sql("$insert;" x 5);
$sub->blocked_pid;
$pub->wait_for('SELECT pending_transactions = 5 FROM replicate.status');
$pub->sql($away);
$obstacle->quit;
$pub->sql("$insert; ALTER TABLE item ADD COLUMN size int DEFAULT 7; $insert");

my $offset = -s $publisher->logfile;
my $database = $pub->sql('SELECT oid FROM pg_database WHERE datname = current_database()');
$publisher->restart;
$publisher->wait_for_log(qr/replication in database $database waits/, $offset);
$pub->wait_for($workers, 0);
is($sub->sql('SELECT count(*) FROM item WHERE id > 8'),
	0, 'nothing is delivered while the versions differ');
is($pub->sql($pub->slot_query('count(*)')), 1, 'the slot is kept');
like(
	$pub->status('state, lag IS DISTINCT FROM 0, last_error, hint'),
	qr/^stopped\|t\|the $difference.*restart.*$back/,
	'the status says why, and what to do');
like(
	$pub->sql('SELECT state, last_error, hint FROM replicate.capture_status'),
	qr/^stopped\|the $difference.*$back/,
	'as does that of capture');
fails_with($pub, $pub->sync_call, $difference, $back, 'waiting fails at once');

$pub->sql($back);
converges($pub, $sub, 'after the update, the queue and the WAL are delivered');

$pub->sql("BEGIN; $away; $insert; ROLLBACK; $insert");
converges($pub, $sub, 'the workers come back after an update that is rolled back');

my $update = $pub->session("BEGIN; $away; $insert");
$publisher->safe_psql('postgres',
	"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type = 'replicate launcher'"
);
is($pub->sql('SELECT locktype FROM pg_locks WHERE NOT granted AND pid = ' . $pub->blocked_pid),
	'object', 'a worker that starts during an update waits, and not for a table');
$update->query_safe("$back; COMMIT");
$update->quit;
converges($pub, $sub, 'and then goes on');

my $script = PostgreSQL::Test::Utils::tempdir() . '/insert.sql';
append_to_file($script, "INSERT INTO item VALUES (nextval('ids'));");
$pub->sql('CREATE SEQUENCE ids START 1000');
my $load = $pub->start_pgbench('-R', 200, '-f', $script);
for (1 .. 3)
{
	$pub->sync;
	$pub->sql("$away; $back");
}
$pub->stop_pgbench($load);
converges($pub, $sub, 'updates under load lose and double nothing');
unlike(slurp_file($publisher->logfile), qr/deadlock/, 'and nothing has deadlocked');
$pub->sql('DROP EXTENSION replicate');

# Each server is updated by itself.
($pub, $sub) = pull_pair($publisher, $remote, 'pulled');
$pub->publish;
pull($sub, $pub);
$sub->sql($away);
$pub->sql($insert);
like($sub->status('state, last_error'), qr/^stopped\|the $difference/,
	'a pulling subscriber stops');
$sub->sql($back);
pulls_all($pub, $sub, 'and goes on after its update');
drop_pair($pub, $sub);

($pub, $sub) = map { Replicate::Database->create($publisher, $_) } qw(source target);
$pub->sql('CREATE TABLE item AS SELECT 1 AS id; CREATE EXTENSION replicate');
$pub->publish;
my $dist = distribute($remote, $pub);
$dist->subscribe($sub);
$dist->sync;
$pub->sql("$away; $insert");
$dist->wait_for("SELECT last_error LIKE '%has version next%' FROM replicate.capture_status");
is($sub->sql('SELECT count(*) FROM item'), 1, 'a distributor waits for its publisher');
$pub->sql($back);
converges($dist, $sub, 'and goes on after the update there');

done_testing();
