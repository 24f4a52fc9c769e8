# A subscriber that is unreachable, down or hung.
use strict;
use warnings FATAL => 'all';

use IO::Socket::INET;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub) = database_pair($publisher, $subscriber, 'network');
$pub->publish;

# A bound port refuses connections until it listens, and then leaves them unanswered.
my $socket = IO::Socket::INET->new(LocalAddr => '127.0.0.1', Proto => 'tcp')
  or die "could not bind: $!";
my $dsn = 'host=127.0.0.1 port=' . $socket->sockport . ' dbname=none';

fails_with($pub, $pub->subscribe_call($dsn), qr/refused/, qr/\S/, 'an unreachable host');
like($pub->sql("SELECT fix FROM replicate.check_setup('$dsn') WHERE NOT ok"),
	qr/\S/, 'check_setup reports it');

$socket->listen(10);
for my $call ($pub->subscribe_call($dsn), "SELECT replicate.check_setup('$dsn')")
{
	like(
		$pub->error("SET statement_timeout = '300ms'; $call"),
		qr/statement timeout/,
		'a call to a silent host can be cancelled');
}
fails_with($pub, $pub->subscribe_call("$dsn connect_timeout=2"),
	qr/time/, qr/\S/, 'connect_timeout is honoured');

fails_with(
	$pub,
	$pub->subscribe_call($subscriber->connstr . ' dbname=absent'),
	qr/"absent" does not exist/,
	qr/\S/, 'an unknown database');
fails_with(
	$pub,
	$pub->subscribe_call($pub),
	qr/itself|same database/,
	qr/\S/, 'a subscriber that is the publisher itself');
is($pub->sql('SELECT count(*) FROM replicate.subscriptions'), 0, 'nothing is half made');

my $neighbour = Replicate::Database->create($publisher, 'neighbour');
$pub->subscribe($neighbour, name => 'near');
converges($pub, $neighbour, 'another database of the same server will do', subscription => 'near');
$pub->call('drop_subscription', 'near');

# An outage.
$pub->subscribe($sub);
$pub->sync;
$subscriber->stop;
$pub->sql("INSERT INTO item VALUES (4, 'during the outage')");
$pub->wait_for_state('retrying');
like($pub->status('last_error'), qr/connect/, 'an outage is retried, and shown');
like(
	$pub->error("SELECT replicate.wait_for_sync('s', '2 s')"),
	qr/ERROR: .*time.*connect/s,
	'wait_for_sync times out with the cause');
$subscriber->start;
converges($pub, $sub, 'delivery resumes by itself');
is($pub->status('state, last_error'), 'replicating|', 'and the error is cleared');

# A stopped process keeps its sockets open, as a peer behind a hung network does.
my @frozen;
END { kill 'CONT', @frozen; }

# Freezes the subscriber in mid-delivery, with more to come than the socket's buffers hold.
sub hang_subscriber
{
	my $lock = $sub->session('BEGIN; LOCK item');

	$pub->sql(
		"INSERT INTO item SELECT (SELECT max(id) FROM item) + g, repeat(md5(g::text), 30)
		   FROM generate_series(1, 10000) g");
	@frozen = $sub->blocked_pid;
	kill 'STOP', @frozen;
	$lock->quit;
	return;
}

sub thaw_subscriber
{
	return kill 'CONT', splice @frozen;
}

hang_subscriber();
my $agent = $pub->worker_pid('agent');
like(
	$pub->error("SET statement_timeout = '300ms';" . $pub->sync_call),
	qr/statement timeout/,
	'wait_for_sync on a hung subscriber can be cancelled');
is($pub->sql("SELECT pg_terminate_backend($agent, 20000)"), 't', 'a hung agent can be ended');
thaw_subscriber();
converges($pub, $sub, 'its successor applies the transaction once');

hang_subscriber();
ok($pub->pause_subscription, 'a hung subscription can be paused');
$pub->call('resume_subscription', 's');
{
	local $ENV{PGCTLTIMEOUT} = 20;
	ok($publisher->stop('fast', fail_ok => 1), 'a hung subscriber does not block a shutdown');
}
$publisher->start;
thaw_subscriber();
converges($pub, $sub, 'nothing is lost by it');

hang_subscriber();
$agent = $pub->worker_pid('agent');
$pub->call('drop_subscription', 's');
ok($pub->wait_for("SELECT count(*) = 0 FROM pg_stat_activity WHERE pid = $agent"),
	'a hung subscription can be dropped');
thaw_subscriber();

done_testing();
