# A queue row that is damaged or missing is never delivered, and the subscriber can be mended.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my ($pub, $sub) = replicated_pair(start_publisher(), start_subscriber(), 'shop');
my $damaged = qr/the distribution queue is damaged/;
my $flip =
  'payload = set_bit(payload, length(payload) * 8 - 9, 1 - get_bit(payload, length(payload) * 8 - 9))';
my $next_id = 10;

# Queues a transaction for the paused subscription. Returns its LSN, and the condition for its row.
sub enqueue
{
	my ($rows) = @_;
	my $head = $pub->sql('SELECT replicate.queue_head()');
	my $first = $next_id;

	$next_id += $rows // 1;
	$pub->sql(
		"INSERT INTO item SELECT i, repeat('x', 1000) FROM generate_series($first, $next_id - 1) i"
	);
	my $lsn = wait_until(
		'the transaction',
		sub { $pub->sql("SELECT lsn FROM replicate.pending_transactions('s') WHERE lsn > '$head'") }
	);
	return ($lsn, "stream = 0 AND ordinal = '$lsn'::pg_lsn - '0/0'");
}

sub halt
{
	$pub->pause_subscription;
	return $sub->wait_for(
		"SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'replicate'");
}

sub restart_writer
{
	my $pid = $pub->worker_pid('queue writer');

	$pub->sql('SELECT replicate.restart_capture()');
	return wait_until('a new queue writer', sub { $pub->worker_pid('queue writer') != $pid });
}

sub is_mended
{
	my ($test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$pub->sql('INSERT INTO item VALUES (' . $next_id++ . ')');
	$pub->sync;
	is_deeply([ $sub->contents, $pub->status('state, pending_transactions') ],
		[ $pub->contents, 'replicating|0' ], $test_name);
	return halt();
}

sub stops_and_mends
{
	my ($test_name, $command) = @_;
	my $before = $sub->contents;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$pub->call('resume_subscription', 's');
	stops_with($pub, $damaged, $test_name);
	is_deeply($sub->contents, $before, "$test_name: nothing is delivered");
	$pub->sql($command // $pub->status('hint'));
	return is_mended("$test_name: " . ($command ? 'resync' : 'the hint') . ' mends it');
}

halt();
my ($lsn, $row) = enqueue();
enqueue();
for my $fault (
	$flip,
	"payload = ''",
	'ordinal = ordinal + 1',
	'after_lsn = after_lsn - 8',
	"last_xid = '1'",
	"last_commit = last_commit + '1 s'",
	'format = 7',
	'raw_size = 2147483647',
	'totals = set_byte(totals, 11, 99)',
	'payload_checksum = ~payload_checksum',
	'checksum = ~checksum')
{
	like(
		$pub->error(
			"BEGIN; UPDATE replicate.queue_0 SET $fault WHERE $row;
			 SELECT FROM replicate.browse_commands('$lsn')"),
		$damaged,
		'damage is noticed in ' . $fault =~ s/ .*//r);
}

$pub->sql("UPDATE replicate.queue_0 SET $flip WHERE $row");
fails_with($pub, $_, $damaged, 'reinitialize', "$_ reports it")
  for "SELECT FROM replicate.pending_transactions('s')", "SELECT FROM replicate.validate('s')",
  "SELECT replicate.skip_transaction('s', '$lsn')";
is($pub->status('state, lag, pending_transactions'),
	'paused||', 'the status claims no backlog or lag');
stops_and_mends('a damaged payload');

($lsn, $row) = enqueue();
$pub->sql("UPDATE replicate.queue_0 SET $flip WHERE $row");
stops_and_mends('a damaged payload in the last row', "SELECT FROM replicate.resync('s')");

($lsn, $row) = enqueue();
enqueue();
$pub->sql("UPDATE replicate.queue_0 SET after_lsn = '0/1' WHERE $row");
stops_and_mends('a damaged link between rows', "SELECT FROM replicate.resync('s')");

my $piece = 'ordinal = 1 AND stream = (SELECT max(stream) FROM replicate.queue_0)';
($lsn) = enqueue(6000);
$pub->sql("UPDATE replicate.queue_0 SET $flip WHERE $piece");
like($pub->error("SELECT count(*) FROM replicate.browse_commands('$lsn')"),
	$damaged, 'a damaged piece is not listed');
stops_and_mends('a damaged piece');

# What was skipped is made good without the queue.
($lsn, $row) = enqueue();
$pub->sql("SELECT replicate.skip_transaction('s', '$lsn'), replicate.resume_subscription('s')");
$pub->sync;
$pub->sql(
	"UPDATE replicate.queue_0 SET $flip WHERE $row; SELECT FROM replicate.apply_skipped('s')");
is_mended('apply_skipped does without a damaged row');

# The rest are gaps, or become gaps, which the agent mends by itself.
my %gaps = (
	'a missing row' => sub {
		(undef, $row) = enqueue();
		enqueue();
		$pub->sql("DELETE FROM replicate.queue_0 WHERE $row");
	},
	'a missing piece' => sub {
		enqueue(6000);
		$pub->sql("DELETE FROM replicate.queue_0 WHERE $piece");
	},
	'a missing last row' => sub {
		(undef, $row) = enqueue();
		$pub->sql("DELETE FROM replicate.queue_0 WHERE $row");
	},
	'a last row that is out of place' => sub {
		(undef, $row) = enqueue();
		$pub->sql("UPDATE replicate.queue_0 SET ordinal = ordinal * 1000 WHERE $row");
	},
	'a last row that is missing behind the watermark, when the queue writer starts' => sub {
		($lsn, $row) = enqueue();
		$pub->sql("SELECT pg_logical_emit_message(true, 'filler', repeat('x', 3000000))");
		$pub->wait_for("SELECT watermark > '$lsn' FROM replicate.capture_state");
		$pub->sql("DELETE FROM replicate.queue_0 WHERE $row");
		restart_writer();
	},
	'a queue of damaged rows and markers, when the queue writer starts' => sub {
		enqueue();
		$pub->sql('UPDATE replicate.queue_0 SET checksum = ~checksum');
		restart_writer();
		$pub->wait_for('SELECT replicate.queue_head() IS NOT NULL');
	});
for my $name (sort keys %gaps)
{
	$gaps{$name}->();
	$pub->call('resume_subscription', 's');
	is_mended("$name is mended");
}

enqueue();
$pub->sql(
	"UPDATE replicate.queue_0 SET checksum = ~checksum WHERE stream <> 0 OR raw_size = 0;
	 ALTER SYSTEM SET replicate.queue_history_size = 0; SELECT pg_reload_conf();
	 SELECT replicate.reinitialize('s'), replicate.resume_subscription('s');
	 INSERT INTO item SELECT -i, string_agg(md5(i || ' ' || j), '')
	   FROM generate_series(1, 300) i, generate_series(1, 200) j GROUP BY i");
$pub->wait_for('SELECT trimmed_until IS NOT NULL FROM replicate.capture_state');
is_mended('a segment with damaged markers and pieces is trimmed');

done_testing();
