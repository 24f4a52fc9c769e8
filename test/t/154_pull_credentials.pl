# How a pull subscriber logs in: passwords, password files, service files and TLS.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Pull;
use Replicate::Test;
use Test::More;

my $folder = PostgreSQL::Test::Utils::tempdir;
local $ENV{PGSERVICEFILE} = "$folder/services";
local $ENV{PGPASSFILE} = "$folder/pgpass";
my $publisher = start_publisher('publisher', "listen_addresses = '127.0.0.1'");
my $subscriber = start_puller();
my ($pub, $sub) = pull_pair($publisher, $subscriber, 'bank');
my $keywords = 'host=127.0.0.1 port=' . $publisher->port . ' dbname=bank user=courier';

sub admit
{
	my ($node, $line) = @_;

	unlink $node->data_dir . '/pg_hba.conf';
	$node->append_conf('pg_hba.conf', "$line\nlocal all all trust");
	return $node->restart;
}

sub delivers
{
	my ($test_name, $option, $dsn) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$sub->sql("SELECT replicate.alter_subscription('s', $option => '$dsn')");
	$pub->sql('INSERT INTO item SELECT max(id) + 1 FROM item');
	return pulls_all($pub, $sub, $test_name);
}

sub rotate_password
{
	my ($db, $password) = @_;

	$db->sql(
		"ALTER ROLE courier PASSWORD '$password';
		 SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'courier'");
	return $sub->wait_for(
		"SELECT state = 'retrying' AND last_error ~ 'password authentication failed' FROM replicate.status"
	);
}

$pub->publish;
$pub->sql("CREATE ROLE courier LOGIN PASSWORD 'sesame1'");
$pub->call('grant_publication', 'p', 'courier');
$sub->sql("CREATE ROLE courier LOGIN SUPERUSER PASSWORD 'sesame2'");
admit($publisher, 'host all all 127.0.0.1/32 scram-sha-256');
admit($subscriber, 'local all courier scram-sha-256');

fails_with(
	$sub,
	pull_call("$keywords password=sesame0"),
	qr/distributor.*password authentication failed/,
	qr/password/, 'a wrong password');
pull($sub, "$keywords password=sesame1", local_dsn => 'user=courier password=sesame2');
ok(rotate_password($pub, 'sesame3'), 'a rotated password is named, and retried');
delivers('the new one', dsn => "$keywords password=sesame3");
ok(rotate_password($sub, 'sesame4'), "so is the subscriber's own");
delivers('the new one', local_dsn => 'user=courier password=sesame4');
is($pub->sql("SELECT dsn ~ 'sesame|courier' FROM replicate.subscription_settings"),
	'f', 'which the distributor does not have');

append_to_file("$folder/pgpass", "127.0.0.1:*:bank:courier:sesame3\n");
chmod 0600, "$folder/pgpass";
delivers('a password file', dsn => $keywords);
append_to_file("$folder/services", join "\n", '[head]', split(' ', $keywords), '');
delivers('a service file', dsn => 'service=head');
unlike(slurp_file($_->logfile), qr/sesame/, 'no password is logged') for $publisher, $subscriber;

SKIP:
{
	skip 'this PostgreSQL is built without TLS', 2 if $pub->sql('SHOW ssl_library') eq '';

	run_command(
		[
			qw(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2),
			-subj => '/CN=head.test',
			-keyout => "$folder/server.key",
			-out => "$folder/server.crt"
		]);
	chmod 0600, "$folder/server.key" or die "openssl has failed: $!";
	$publisher->append_conf('postgresql.conf',
		"ssl = on\nssl_cert_file = '$folder/server.crt'\nssl_key_file = '$folder/server.key'");
	admit($publisher, 'hostssl all all 127.0.0.1/32 scram-sha-256');

	my $tls = "$keywords password=sesame3 hostaddr=127.0.0.1 sslmode=verify-full"
	  . " sslrootcert=$folder/server.crt";
	fails_with(
		$sub,
		"SELECT replicate.alter_subscription('s', dsn => '$tls host=other.test')",
		qr/does not match host name/,
		qr/\S/, 'a certificate for another host');
	$pub->sql('INSERT INTO item SELECT g, md5(g::text) FROM generate_series(100, 100000) g');
	delivers('a large transaction over TLS', dsn => "$tls host=head.test");
}

done_testing();
