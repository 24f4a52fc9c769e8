# Administration is transactional, although slots, workers and subscribers are not.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

my ($pub, $sub) = database_pair($publisher, $subscriber, 'calls');
my $publish = "SELECT replicate.create_publication('p')";
my $subscribe = $pub->subscribe_call($sub);

$pub->sql("BEGIN; $publish; $subscribe; ROLLBACK");
$pub->sql("BEGIN; SAVEPOINT a; $publish; $subscribe; ROLLBACK TO a; COMMIT");
ok($pub->wait_for_no_trace, 'rolled-back calls leave no slot or worker');
is( $sub->sql(
		"SELECT count(*) FROM pg_class WHERE relnamespace::regnamespace::text
              IN ('public', 'replicate')"),
	0,
	'and no remote object');

# A slot cannot be made in a transaction that has written, nor may it miss what follows at once.
$pub->sql(
	"BEGIN;
	 INSERT INTO item VALUES (4, 'before the calls');
	 $publish; $subscribe;
	 INSERT INTO item VALUES (5, 'after the calls');
	 COMMIT;
	 INSERT INTO item VALUES (6, 'after the commit')");
converges($pub, $sub, 'publishing and subscribing in a transaction that writes');

fails_with($pub, "BEGIN; DELETE FROM item; SELECT replicate.wait_for_sync('s')",
	qr/transaction/, qr/commit/i, 'wait_for_sync refuses a transaction that has written');

for my $call ("pause_subscription('s')", "drop_subscription('s')", 'pause_capture()')
{
	$pub->sql("BEGIN; SELECT replicate.$call; ROLLBACK; UPDATE item SET note = note || '.'");
	converges($pub, $sub, "a rolled-back $call changes nothing");
}

# Pausing a subscription.
$pub->pause_subscription;
$pub->sql("INSERT INTO item VALUES (7, 'a'), (8, 'b'); DELETE FROM item WHERE id = 1");
$pub->wait_for('SELECT pending_commands >= 3 FROM replicate.status');
is($pub->status('pending_transactions, pending_commands'),
	'2|3', 'status counts what a paused subscription has pending');
is($pub->status("lag > '0'"), 't', 'and shows its lag');
like($pub->error("SELECT replicate.wait_for_sync('s', '100 ms')"),
	qr/paused/, 'wait_for_sync says that it is paused');

$publisher->restart;
is($pub->status('state'), 'paused', 'the pause survives a restart');
is($sub->sql('SELECT max(id) FROM item'), 6, 'nothing was delivered meanwhile');
$pub->call('resume_subscription', 's');
converges($pub, $sub, 'a resumed subscription catches up');

# Pausing capture.
$pub->pause_capture;
$pub->sql("INSERT INTO item VALUES (9, 'uncaptured')");
$publisher->restart;
is($pub->sql('SELECT state, retained_wal > 0 FROM replicate.capture_status'),
	'paused|t', 'paused capture stays paused, and shows the WAL that it holds');
like($pub->error("SELECT replicate.wait_for_sync('s', '100 ms')"),
	qr/paused/, 'wait_for_sync says that capture is paused');
is($sub->sql('SELECT max(id) FROM item'), 8, 'nothing was captured meanwhile');
$pub->call('resume_capture');
converges($pub, $sub, 'resumed capture catches up');

# Moving a subscriber.
$subscriber->safe_psql('postgres',
		'ALTER DATABASE calls ALLOW_CONNECTIONS false;'
	  . "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = 'calls';"
	  . 'ALTER DATABASE calls RENAME TO moved; ALTER DATABASE moved ALLOW_CONNECTIONS true');
my $moved = Replicate::Database->new($subscriber, 'moved');
$pub->sql("DELETE FROM item WHERE id = 9");
$pub->sql("SELECT replicate.alter_subscription('s', dsn => '" . $moved->dsn . "')");
$pub->call('resume_subscription', 's');
converges($pub, $moved, 'a subscription follows a changed dsn');

done_testing();
