# A loader that has handed its tables over does not come back to disturb an agent that is behind.

use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my ($pub, $sub) = database_pair(start_publisher(), start_subscriber(), 'shop');
$pub->sql('CREATE TABLE late (id int PRIMARY KEY)');
$pub->publish(tables => '{item}');
$pub->subscribe($sub);
$pub->sync;

# The loader waits for the writer, and meanwhile the agent comes to be held up.
my $writer = $pub->session('BEGIN; INSERT INTO late VALUES (1)');
$pub->call('add_article', 'p', 'late');
$pub->worker_pid('loader');
$pub->sql("UPDATE item SET note = 'early'");
$sub->wait_for("SELECT bool_and(note = 'early') FROM item");
$pub->sql(
	"BEGIN; SELECT replicate.alter_subscription('s', apply_delay => '1 hour');
	 UPDATE item SET note = 'held'; COMMIT");
$pub->wait_for("SELECT waiting_for LIKE 'apply_delay%' FROM replicate.status");
$writer->query_safe('COMMIT');
$writer->quit;

$pub->wait_for("SELECT count(*) = 0 FROM replicate.wanted_workers WHERE kind = 'loader'");
is($sub->sql('SELECT id, (SELECT min(note) FROM item) FROM late'),
	'1|early', 'the loader is done, although the agent is behind');

$pub->sql(
	"INSERT INTO late VALUES (2); SELECT replicate.alter_subscription('s', apply_delay => '0')");
converges($pub, $sub, 'the agent delivers both tables');

done_testing();
