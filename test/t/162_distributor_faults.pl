# Outages, broken links and restores of a remote distributor and its publisher.

use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Disaster;
use Replicate::Distributor;
use Replicate::Drift;
use Replicate::Link;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $distributor = start_distributor('distributor', "replicate.link_timeout = '2s'");
my $subscriber = start_subscriber();
my ($pub, $sub) = database_pair($publisher, $subscriber, 'bank', $BANK);
my $link = Replicate::Link->new($publisher);
$pub->publish;
my $dist = distribute($distributor, $pub, $link->dsn($pub));
$dist->subscribe($sub);
$dist->sync;

sub names_fault
{
	my ($cause, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return ok(
		$dist->wait_for(
			"SELECT state = 'retrying' AND last_error ~ '$cause' FROM replicate.status"),
		$test_name);
}

sub write_rows
{
	return $pub->sql('INSERT INTO ledger (account) VALUES (1); INSERT INTO journal VALUES (1)');
}

sub slot_passes
{
	my ($lsn) = @_;
	return $pub->slot_query("confirmed_flush_lsn > '$lsn'");
}

$link->cut(after => 1_000_000);
fill_queue($pub, 6);
$link->wait_for_fault;
names_fault('publisher', 'a link that drops in a transaction is named');
$link->restore;
catches_up($dist, $sub, 'and retried');

$link->silence(after => 1_000_000);
fill_queue($pub, 6);
$link->wait_for_fault;
names_fault('silent', 'so is one that goes silent');
$link->restore(only_new => 1);
catches_up($dist, $sub, 'although its session lingers on the publisher');

my $login = $pub->dsn . ' user=courier';
$pub->sql("CREATE ROLE courier SUPERUSER LOGIN PASSWORD 'old'");
my $hba = slurp_file($publisher->data_dir . '/pg_hba.conf');
unlink $publisher->data_dir . '/pg_hba.conf';
$publisher->append_conf('pg_hba.conf', "local all courier scram-sha-256\n$hba");
$publisher->reload;
$dist->call('alter_publisher', 'source', "$login password=old");
$dist->sync;
$pub->sql(
	"ALTER ROLE courier PASSWORD 'new';
           SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'courier'");
write_rows();
names_fault('password authentication failed', 'a rotated password is named');
$dist->call('alter_publisher', 'source', "$login password=new");
catches_up($dist, $sub, 'and can be set');
$dist->call('alter_publisher', 'source', $pub->dsn);

my $greeting = $pub->sql("SELECT pg_get_functiondef('replicate.greet_distributor'::regproc)");
$pub->sql($greeting =~ s/p\.\*/p.protocol, p.format + 1/r);
$dist->call($_) for qw(pause_capture resume_capture);
write_rows();
names_fault('format 2', 'so is another format');
$pub->sql($greeting);
$dist->call($_) for qw(pause_capture resume_capture);
catches_up($dist, $sub, 'with nothing lost');

my $load = start_load($pub);
$distributor->stop('immediate');
more_rows($pub);
$distributor->start;
more_rows($sub);

# This backup is older than what the publisher lets go of.
$distributor->backup('plain');
more_rows($pub);
$pub->wait_for(slot_passes($pub->sql('SELECT pg_current_wal_lsn()')));
$pub->stop_pgbench($load);
catches_up($dist, $sub, 'the publisher goes on while the distributor is down');

my $clone = Replicate::Database->new(start_copy($distributor, 'plain', 'clone'), 'bank');
ok($clone->wait_for("SELECT state = 'stopped' AND hint ~ 'adopt' FROM replicate.status"),
	'a copy of the distributor stays idle');
write_rows();
catches_up($dist, $sub, 'and takes nothing from the original');
$clone->call('adopt');
$clone->{publisher} = $pub;
write_rows();
is_mended_by_itself($clone, $sub, qr/gap/, 'once adopted, it finds the gap');
ok( $dist->wait_for(
		"SELECT last_error ~ 'another copy of this distributor' FROM replicate.capture_status"),
	'and the original is fenced off');
$distributor->stop('immediate');
($dist, $distributor) = ($clone, $clone->{node});

$dist->sql("SELECT replicate.alter_publication('p', sync_with_backup => true)");
$load = start_load($pub);
more_rows($sub);
my $before = $pub->sql('SELECT pg_current_wal_lsn()');
$dist->wait_for("SELECT durable_lsn > '$before' FROM replicate.subscription_state");
more_rows($sub) for 1 .. 3;
is($pub->sql(slot_passes($before)),
	'f', 'with sync_with_backup the publisher keeps its WAL, while delivery goes on');
wait_until(
	'a backup that releases WAL',
	sub {
		my $reached = $dist->sql('SELECT pg_current_wal_lsn()');
		system_or_bail('rm', '-rf', $distributor->backup_dir . '/synced');
		$distributor->backup('synced');
		$dist->call('backup_completed', $reached);
		return $pub->sql(slot_passes($before)) eq 't';
	});
more_rows($sub);
my $mendings = events($dist, 'mending');
restore($distributor, 'synced');
more_rows($sub);
$pub->stop_pgbench($load);
is_mended($dist, $sub, 'a distributor that is restored from its last backup loses nothing');
is(events($dist, 'mending'), $mendings, 'and needs no comparison');
$dist->sql("SELECT replicate.alter_publisher('source', sync_with_backup => false)");

$publisher->stop;
$publisher->backup_fs_cold('cold');
$publisher->start;
$pub->sql("INSERT INTO branch VALUES (3, 'delivered')");
$dist->sync;
$dist->pause_subscription;
$pub->sql("INSERT INTO branch VALUES (4, 'queued')");
$dist->wait_for('SELECT pending_transactions = 1 FROM replicate.status');
restore($publisher, 'cold');
fill_queue($pub, 1);
ok( $dist->wait_for(
		"SELECT last_error ~ 'undelivered transactions that it has lost' FROM replicate.capture_status"
	),
	'the queue outlives a restore of the publisher');
$dist->call('resume_subscription', 's');
stops_with(
	$dist,
	qr/transactions that this publisher does not/,
	'once it is delivered, the subscription');
is(resync($dist, "tables => '{branch}', direction => 'to_publisher'"),
	'branch 2 0 0', 'what was lost can be brought back');
$dist->call('reinitialize', 's');
is_mended($dist, $sub, 'and delivery goes on');

done_testing();
