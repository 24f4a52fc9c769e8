# Passwords, password files, service files and TLS, which work as in libpq.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Test;
use Test::More;

my $folder = PostgreSQL::Test::Utils::tempdir;

sub write_secret
{
	my ($name, $text) = @_;

	append_to_file("$folder/new", $text);
	chmod 0600, "$folder/new";
	rename "$folder/new", "$folder/$name" or die "could not rename: $!";
	return;
}

local $ENV{PGSERVICEFILE} = "$folder/services";
local $ENV{PGPASSFILE} = "$folder/pgpass";
my $publisher = start_publisher();
my $subscriber = start_subscriber('subscriber', "listen_addresses = '127.0.0.1'");
my $port = $subscriber->port;
my ($pub, $sub) = database_pair($publisher, $subscriber, 'bank');
$pub->publish;

sub admit
{
	my ($line) = @_;

	unlink $subscriber->data_dir . '/pg_hba.conf';
	$subscriber->append_conf('pg_hba.conf', "local all all trust\n$line");
	return $subscriber->restart;
}

sub delivers
{
	my ($test_name, $dsn) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$pub->sql("SELECT replicate.alter_subscription('s', dsn => '$dsn')") if defined $dsn;
	$pub->sql('INSERT INTO item SELECT max(id) + 1 FROM item');
	return converges($pub, $sub, $test_name);
}

sub is_refused
{
	my ($test_name, $dsn, $cause) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return fails_with($pub, "SELECT replicate.alter_subscription('s', dsn => '$dsn')",
		$cause, qr/\S/, $test_name);
}

sub rotate_password
{
	my ($password) = @_;

	$sub->sql(
		"ALTER ROLE courier PASSWORD '$password';
		 SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'courier'");
	$pub->sql('INSERT INTO item SELECT max(id) + 1 FROM item');
	return $pub->wait_for(
		"SELECT state = 'retrying' AND last_error ~ 'password authentication failed' FROM replicate.status"
	);
}

my $keywords = "host=127.0.0.1 port=$port dbname=bank user=courier";
my $uri = "postgresql://courier\@127.0.0.1:$port/bank";

$sub->sql("CREATE ROLE courier LOGIN SUPERUSER PASSWORD 'sesame1'");
admit('host all all 127.0.0.1/32 scram-sha-256');
fails_with(
	$pub,
	$pub->subscribe_call("$keywords password=sesame0"),
	qr/password authentication failed/,
	qr/password/, 'a wrong password');
$pub->subscribe("$keywords password=sesame1");
delivers('the right one');

ok(rotate_password('sesame 2@'), 'a rotated password is named, and retried');
delivers('the new one, in a URI', $uri =~ s/courier/courier:sesame%202%40/r);

is_refused('no password', $keywords, qr/no password supplied/);
write_secret('pgpass', "127.0.0.1:$port:bank:courier:sesame 2\@\n");
delivers("the server's password file", $keywords);
rotate_password('sesame3');
write_secret('pgpass', "*:*:*:courier:sesame3\n");
delivers('which is read again at each attempt');
rename "$folder/pgpass", "$folder/other" or die "could not rename: $!";
delivers('a password file by name', "$uri?passfile=$folder/other");

write_secret('services', join "\n", '[branch]', split(' ', $keywords),
	'password=sesame3', "fallback_application_name=from_service\n");
delivers("a service as $_", $_) for 'service=branch', 'postgresql://?service=branch';
is( $sub->sql("SELECT count(*) > 0 FROM pg_stat_activity WHERE application_name = 'from_service'"),
	't', 'its options take precedence over our defaults');
is_refused('an unknown service', 'service=absent', qr/service "absent" not found/);

unlike(
	$pub->sql('TABLE replicate.subscriptions; TABLE replicate.status; TABLE replicate.history')
	  . slurp_file($publisher->logfile),
	qr/sesame/,
	'no password is shown or logged');

# certify(NAME, COMMON NAME, ISSUER): without an issuer, it is an authority.
sub certify
{
	my ($name, $common_name, $issuer) = @_;
	my (undef, $errors) = run_command(
		[
			qw(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2),
			-subj => "/CN=$common_name",
			-keyout => "$folder/$name.key",
			-out => "$folder/$name.crt",
			$issuer ? (-CA => "$folder/$issuer.crt", -CAkey => "$folder/$issuer.key") : ()
		]);

	chmod 0600, "$folder/$name.key" or die "openssl has failed: $errors";
	return;
}

SKIP:
{
	skip 'this PostgreSQL is built without TLS', 1 if $sub->sql('SHOW ssl_library') eq '';

	certify(@$_)
	  for [qw(root root)], [qw(stranger stranger)], [qw(server branch.test root)],
	  [qw(client courier root)];
	$subscriber->append_conf(
		'postgresql.conf', join "\n", 'ssl = on',
		"ssl_cert_file = '$folder/server.crt'",
		"ssl_key_file = '$folder/server.key'",
		"ssl_ca_file = '$folder/root.crt'");
	admit('hostssl all all 127.0.0.1/32 cert');

	my $tls = "hostaddr=127.0.0.1 sslmode=verify-full sslrootcert=$folder/root.crt";
	my $certificate = "sslcert=$folder/client.crt sslkey=$folder/client.key";
	my $dsn = "$keywords host=branch.test $tls $certificate";

	delivers('verify-full and a client certificate', $dsn);
	delivers('the same in a URI',
		"postgresql://courier\@branch.test:$port/bank?" . ("$tls $certificate" =~ tr/ /&/r));
	$pub->sql('INSERT INTO item SELECT g, md5(g::text) FROM generate_series(100, 100000) g');
	delivers('a large transaction');
	is_refused('another host name', "$dsn host=other.test", qr/does not match host name/);
	is_refused(
		'another authority',
		"$dsn sslrootcert=$folder/stranger.crt",
		qr/certificate verify failed/);
	is_refused(
		'no client certificate',
		"$keywords host=branch.test $tls",
		qr/requires a valid client certificate/);
}

done_testing();
