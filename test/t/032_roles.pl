# Passwords, and roles that are not superusers, on either side.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

my ($pub, $sub) = database_pair(
	$publisher, $subscriber, 'roles', q{
	CREATE ROLE applier;
	CREATE ROLE operator;
	CREATE TABLE item (id int PRIMARY KEY, note text);
	ALTER TABLE item OWNER TO applier;
	INSERT INTO item VALUES (1, 'one'), (2, 'two'), (3, 'three');
});
$sub->sql("CREATE ROLE applier LOGIN PASSWORD 'sesame'");
unlink $subscriber->data_dir . '/pg_hba.conf';
$subscriber->append_conf('pg_hba.conf', "local all applier scram-sha-256\nlocal all all trust");
$subscriber->restart;
$pub->publish;

my $dsn = $sub->dsn . ' user=applier password=sesame';
my $wrong = $sub->dsn . ' user=applier password=barley';

fails_with($pub, $pub->subscribe_call($wrong), qr/password/, qr/password/, 'a wrong password');
unlike($pub->error($pub->subscribe_call($wrong)), qr/barley/, 'which the message does not repeat');

# The harness logs all statements, which a server does not by default.
my $quietly = "SET log_statement = none;\n";
my $logged = -s $publisher->logfile;
$pub->error($quietly . $_)
  for $pub->subscribe_call($wrong), "SELECT replicate.CHECK_SETUP(dns => '$wrong')",
  "SELECT replicate.alter_subscription('none', dsn => 'postgresql://applier:barley\@/bank')",
  "DO \$\$ BEGIN PERFORM replicate.create_subscription('s', 'none', '$wrong'); END \$\$",
  "DO \$\$ BEGIN PERFORM replicate.create_subscription('$wrong'); END \$\$",
  "SELECT replicate.drop_subscription('unknown')";
my $log = PostgreSQL::Test::Utils::slurp_file($publisher->logfile, $logged);
unlike($log, qr/barley/, 'nor does the server log, however the call fails');
like($log, qr/STATEMENT: .*'unknown'/, 'which still has other statements');

my $fixes = "SELECT fix FROM replicate.check_setup('$dsn') WHERE NOT ok";
like($pub->sql($fixes), $_, "check_setup has the fix $_")
  for qr/GRANT SET ON PARAMETER session_replication_role/, qr/GRANT CREATE ON DATABASE/;
fails_with($pub, $pub->subscribe_call($dsn), qr/\S/, qr/GRANT/, 'missing rights');
is($sub->sql("SELECT to_regnamespace('replicate') IS NULL"), 't', 'nothing is half made');

$sub->sql(
	'GRANT SET ON PARAMETER session_replication_role TO applier;
	 GRANT CREATE ON DATABASE roles TO applier;
	 GRANT CREATE ON SCHEMA public TO applier');
is($pub->sql($fixes), '', 'check_setup is content once they are granted');

# The caller, too, is no superuser, and must not borrow the server's own way in.
$pub->sql(
	'GRANT USAGE ON SCHEMA replicate TO operator;
	 GRANT EXECUTE ON FUNCTION replicate.create_subscription TO operator');
my $as_operator = 'SET SESSION AUTHORIZATION operator;';
fails_with($pub, $as_operator . $pub->subscribe_call($dsn),
	qr/permission|read/, qr/\S/, 'a caller who cannot read the tables cannot subscribe to them');
$pub->sql('GRANT pg_read_all_data TO operator');
fails_with($pub, $as_operator . $pub->subscribe_call($sub),
	qr/password/, qr/\S/, 'a caller who is no superuser needs a password');
fails_with($pub, $as_operator . $pub->subscribe_call($sub->dsn . ' password=unasked'),
	qr/password/, qr/\S/, 'one that the subscriber asks for');

$pub->sql($as_operator . $pub->subscribe_call($dsn));
$pub->sync;
$pub->sql(
	"TRUNCATE item;
	 INSERT INTO item SELECT g, 'new' FROM generate_series(1, 1000) g;
	 UPDATE item SET note = 'changed' WHERE id = 1;
	 DELETE FROM item WHERE id = 2");
converges($pub, $sub, 'replication without a superuser on either side');
unlike($pub->sql('TABLE replicate.subscriptions; TABLE replicate.status'),
	qr/sesame/, 'the views do not show the password');

# The DELETE would match no row, and look like a harmless conflict.
$sub->sql('ALTER TABLE item ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY');
$pub->sql('DELETE FROM item WHERE id = 3');
stops_with($pub, qr/row-level security/, 'forced row security');
$sub->sql('ALTER ROLE applier BYPASSRLS');
$pub->call('resume_subscription', 's');
converges($pub, $sub, 'BYPASSRLS gets past it');

$sub->sql('REVOKE UPDATE ON item FROM applier');
$pub->sql("UPDATE item SET note = 'denied' WHERE id = 1");
stops_with($pub, qr/permission denied/, 'a revoked right');
$sub->sql('GRANT UPDATE ON item TO applier');
$pub->call('resume_subscription', 's');
converges($pub, $sub, 'nothing is lost by it');

$sub->sql("ALTER ROLE applier PASSWORD 'barley'");
$subscriber->restart;
$pub->sql('DELETE FROM item WHERE id = 4');
ok($pub->wait_for("SELECT last_error ~ 'password' AND hint <> '' FROM replicate.status"),
	'a changed password shows in the status');
$pub->sql("SELECT replicate.alter_subscription('s', dsn => '$wrong')");
$pub->call('resume_subscription', 's');
converges($pub, $sub, 'delivery goes on with the new one');

# The schema's owner could add functions that the extension's would call as superuser.
my $squatted = Replicate::Database->create($publisher, 'squatted');
for my $case (
	[ 'that another role owns' => 'CREATE SCHEMA replicate AUTHORIZATION operator' ],
	[
		'in which another role can create' =>
		  'CREATE SCHEMA replicate; GRANT CREATE ON SCHEMA replicate TO operator'
	])
{
	fails_with($squatted, "BEGIN; $case->[1]; CREATE EXTENSION replicate",
		qr/schema/, qr/\S/, "the extension refuses a schema $case->[0]");
}

done_testing();
