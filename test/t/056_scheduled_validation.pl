# Validations that run by themselves: on a schedule, and after DDL.
use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub) =
  replicated_pair($publisher, $subscriber, 'scheduled', undef, validate_every => '1 s');

my $runs = 'SELECT count(*) FROM replicate.validations';

sub drift_comes_to
{
	my ($rows, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return ok($pub->wait_for('SELECT drift FROM replicate.status', $rows), $test_name);
}

ok($pub->wait_for("SELECT ($runs) >= 2"), 'validations run on a schedule');
is($pub->status('drift, last_error, hint'), '0||', 'a sound subscriber shows no drift');

$sub->sql("BEGIN; DELETE FROM item WHERE id = 1; UPDATE item SET note = 'local'; COMMIT");
drift_comes_to(3, 'the status shows drift');
like($pub->status('last_error'), qr/differ/, 'as an error');
is($sub->sql('SELECT count(*) FROM item'), 2, 'it is not mended unasked');
$pub->sql($pub->status('hint'));
is_mended($pub, $sub, 'the hint mends it');
is($pub->status('state, drift, last_error, hint'), 'replicating|0||', 'and clears the status');

$pub->sql("SELECT replicate.alter_subscription('s', auto_resync => true)");
$publisher->restart;
$sub->sql("INSERT INTO item VALUES (9, 'extra')");
$sub->wait_for('SELECT count(*) = 3 FROM item');
is_mended($pub, $sub, 'auto_resync mends it, also after a restart');
ok($pub->wait_for("SELECT count(*) = 1 FROM replicate.conflicts WHERE local_row->>'id' = '9'"),
	'and keeps the removed row');
drift_comes_to(0, 'no drift is left');

my $lock = $sub->session('BEGIN; LOCK item');
my $validator = $pub->worker_pid('validator');
$pub->sql("SELECT pg_terminate_backend($validator, 60000)");
$lock->quit;
my $count = $pub->sql($runs);
ok($pub->wait_for("SELECT ($runs) > $count"), 'the schedule outlives its worker');

$pub->sql("SELECT replicate.alter_subscription('s', validate_every => '0', auto_resync => false)");
$pub->wait_for(
	"SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_type = 'replicate validator'");
$count = $pub->sql($runs);

# Another subscription's schedule is the clock.
my ($clock) = replicated_pair($publisher, $subscriber, 'clock', undef, validate_every => '1 s');
$clock->wait_for("SELECT ($runs) >= 2");
is($pub->sql($runs), $count, 'an interval of zero ends it');

$sub->sql('DELETE FROM item WHERE id = 1');
drift($pub);
is($pub->status('drift'), 1, 'drift that a call finds shows too');
drift($pub, "condition => 'id > 1'");
is($pub->status('drift'), 1, 'a look at other rows does not clear it');
resync($pub);

# Unless DDL is replicated, a rewrite changes rows without a trace in the stream.
$pub->call('alter_publication', 'p', 'false');
$pub->sql('ALTER TABLE item ALTER note TYPE text USING upper(note)');
drift_comes_to(3, 'a rewrite is followed by a validation');
resync($pub);
$sub->sql('ALTER TABLE item ADD added int');
$pub->sql('ALTER TABLE item ADD added int DEFAULT 7');
drift_comes_to(3, 'and so is a new column');

done_testing();
