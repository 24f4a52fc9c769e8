# The launcher, and the life of each database's workers and slot.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

my ($pub, $sub) = replicated_pair($publisher, $subscriber, 'first');
my ($pub2, $sub2) = replicated_pair($publisher, $subscriber, 'second');

$pub->sql("INSERT INTO item VALUES (4, 'first')");
$pub2->sql("INSERT INTO item VALUES (4, 'second')");
converges($pub, $sub, 'one of two publishing databases');
converges($pub2, $sub2, 'the other');
is($pub->status('publication, state, pending_transactions, last_error'),
	'p|replicating|0|', 'status of a healthy subscription');
is($sub->sql("SELECT count(*) FROM pg_extension WHERE extname <> 'plpgsql'"),
	0, 'the subscriber needs no extension');

my $extra = Replicate::Database->create($subscriber, 'extra');
$pub->call('create_publication', 'p2', '{item}');
$pub->subscribe($extra, name => 's2', publication => 'p2');
converges($pub, $extra, 'a second publication and subscriber', subscription => 's2');
is($pub->sql($pub->slot_query("slot_name = 'replicate_' || datoid")),
	't', 'they share the slot of their database');
$pub->call('drop_subscription', 's2');
$pub->call('drop_publication', 'p2');

for my $kind ('launcher', 'manager', 'log reader', 'queue writer', 'agent')
{
	my $pid = $pub->worker_pid($kind);

	$pub->sql(
		"SELECT pg_terminate_backend($pid, 60000);
		 UPDATE item SET note = '$kind' WHERE id = 1");
	isnt($pub->worker_pid($kind), $pid, "a terminated $kind is started again");
	converges($pub, $sub, "delivery goes on after the $kind is back");
}
is($extra->sql('SELECT note FROM item WHERE id = 1'),
	'one', 'a dropped subscription keeps its rows and gets no more');

# Nothing connects to the second database, so only the launcher can have started its workers.
$pub2->sql("INSERT INTO item VALUES (5, 'before the restart')");
$subscriber->stop;
$pub2->sql("INSERT INTO item VALUES (6, 'undelivered at the restart')");
$publisher->restart;
$subscriber->start;
ok($sub2->wait_for('SELECT count(*) = 6 FROM item'), 'workers start with the server');

# Dropping things.
fails_with($pub, "SELECT replicate.drop_publication('p')",
	qr/subscription/, qr/drop_subscription/, 'a publication in use cannot be dropped');

$pub->sql('BEGIN; DROP EXTENSION replicate; ROLLBACK; DELETE FROM item WHERE id = 2');
converges($pub, $sub, 'a rolled-back DROP EXTENSION changes nothing');

$pub->sql('DROP EXTENSION replicate');
ok($pub->wait_for_no_trace, 'DROP EXTENSION leaves no slot or worker');
is($pub->error('UPDATE item SET id = -id'), '', 'the tables still take changes');

$sub->sql('DROP TABLE item');
$pub->sql('CREATE EXTENSION replicate');
$pub->publish;
$pub->subscribe($sub);
converges($pub, $sub, 'the extension can be created and used again');

$pub->call('drop_subscription', 's');
$pub->call('drop_publication', 'p');
ok($pub->wait_for_no_trace, 'dropping the last publication leaves no slot or worker');

my $postgres = Replicate::Database->new($publisher, 'postgres');
if (my $refusal = $postgres->error('DROP DATABASE second'))
{
	like($refusal, qr/HINT: .*(replicate\.|EXTENSION)/, 'DROP DATABASE says what to do first');
	$pub2->sql('DROP EXTENSION replicate');
	$pub2->wait_for_no_trace;
	$postgres->sql('DROP DATABASE second');
}
ok( $postgres->wait_for(
		"SELECT NOT EXISTS (SELECT FROM pg_replication_slots)
		    AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE datname = 'second')"),
	'DROP DATABASE leaves no slot or worker');

done_testing();
