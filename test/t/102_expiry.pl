# A subscription that holds the queue too long, or too much of it, expires and is mended on return.

use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Disaster;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'replicate.queue_history_size = 0');
my $subscriber = start_subscriber();
my %command = runbook('A subscriber is away', qw(when longer));
my ($pub, $sub) = bank_pair($publisher, $subscriber, 'bank');
my $other = Replicate::Database->create($publisher, 'other');
my $untouched = row_versions($sub, 'branch');

is($pub->sql('SELECT max_retention FROM replicate.publications'), '72:00:00', 'the default');
$pub->call('create_publication', 'q');
$pub->subscribe($other, name => 'other', publication => 'q');
$pub->sync('other');
is($pub->sql($command{when}), '', 'nothing expires while nothing is waiting');

$subscriber->stop;
my $load = start_load($pub);
fill_queue($pub, 2);
$pub->wait_for('SELECT queue_size > 2e6 FROM replicate.capture_status');
isnt($pub->sql($command{when}), '', 'a subscriber that is away has a date');
$pub->sql("SELECT replicate.alter_publication('p', max_retention => '1 s')");
$pub->wait_for_state('expired');
is( events($pub, qw(expiring expired)),
	'expiring expired',
	'past max_retention it expires, after a warning');
like(
	slurp_file($publisher->logfile),
	qr/WARNING:  subscription "s": .* half of max_retention/,
	'which is in the log');
like($pub->status('last_error'), qr/max_retention/, 'the status has the cause');
ok(wait_for_small_queue($pub), 'its space is released');

$pub->sql($command{longer});
$subscriber->start;
$pub->sync;
more_rows($sub);
$pub->stop_pgbench($load);
is_mended_by_itself($pub, $sub, qr/older than the history/, 'on its return it is mended');
is(row_versions($sub, 'branch'), $untouched, 'by difference');

$pub->sql(
	"ALTER SYSTEM SET replicate.max_queue_size = '6MB'; SELECT pg_reload_conf();
           SELECT replicate.alter_publication('p', min_retention => '1 day')");
$pub->pause_subscription;
$load = start_load($pub);
fill_queue($pub, 3);
$pub->wait_for(
	"SELECT bool_or(warning LIKE '%half of replicate.max_queue_size%') FROM replicate.status WHERE subscription = 's'"
);
is($pub->status('state'), 'paused', 'half the size limit brings a warning');
fill_queue($pub, 3);
$pub->wait_for_state('expired');
ok( $pub->wait_for("SELECT queue_size < 6 * 2^20 FROM replicate.capture_status"),
	'all of it an expiry, which frees the space whatever min_retention says');
$pub->sql($pub->status('hint'));
$pub->sync;
$pub->stop_pgbench($load);
is_mended_by_itself($pub, $sub, qr/older than the history/, 'the hint resumes it');
catches_up($pub, $other, 'a subscriber that keeps up is not affected', 'other');

# Expiry alone loses nothing.
$pub->sql(
	"ALTER SYSTEM RESET replicate.max_queue_size; SELECT pg_reload_conf();
           SELECT replicate.alter_publication('p', max_retention => '1 s')");
$pub->wait_for(
	"SELECT durable_lsn = replicate.queue_head() FROM replicate.subscription_state WHERE id = 1");
$pub->pause_subscription;
my $mendings = events($pub, 'mending');
$pub->sql('DELETE FROM branch');
$pub->wait_for_state('expired');
fails_with($pub, drift_call(), 'changes pending', 'resume', 'a comparison does not wait for it');
$pub->call('resume_subscription', 's');
is_mended($pub, $sub, 'while the queue still has its changes, it catches up');
is($pub->status('state, warning') . events($pub, 'mending'),
	"replicating|$mendings", 'without a comparison');

done_testing();
