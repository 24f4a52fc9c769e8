# The history of events.
use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub) = replicated_pair($publisher, $subscriber, 'history');

my $seen = '-infinity';

# Tests the events since the last call. An outage may fail in more than one way in a row.
sub has_recorded
{
	my ($events, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	my $found = $pub->sql(
		"SELECT string_agg(concat_ws(' ', subscription, event), ', ' ORDER BY at)
		   FROM replicate.history WHERE at > '$seen'");
	$seen = $pub->sql('SELECT max(at) FROM replicate.history');
	return is($found =~ s/(s retrying, )+/$1/r, $events, $test_name);
}

sub detail
{
	my ($event) = @_;
	return $pub->sql("SELECT detail FROM replicate.history WHERE event = '$event'");
}

has_recorded('s created, s initialized', 'a new subscription');

$pub->sql("BEGIN; SELECT replicate.pause_subscription('s'); ROLLBACK");
$pub->backlog('INSERT INTO item VALUES (4)');
$pub->sync;
has_recorded('capture paused, capture resumed', 'a pause of capture, but no rolled-back call');

$sub->sql('ALTER TABLE item ADD CONSTRAINT picky CHECK (id <> 5)');
$pub->sql('INSERT INTO item VALUES (5)');
$pub->wait_for_state('stopped');
my $lsn = $pub->status('error_lsn');
$pub->call('skip_transaction', 's', $lsn);
$sub->sql('ALTER TABLE item DROP CONSTRAINT picky');
make_good($pub);
has_recorded('s stopped, s skipped, s made good', 'a stop and a skip');
like(detail('stopped'), qr/picky/, 'with the error');
like(detail('skipped'), qr/\Q$lsn\E.*public\.item/, 'and with what was skipped');

$subscriber->stop;
$pub->sql('INSERT INTO item VALUES (6)');
$pub->wait_for_state('retrying');
$subscriber->start;
$pub->sync;
$pub->wait_for_state('replicating');
has_recorded('s retrying, s recovered', 'an outage');

resync($pub);
$pub->call('reinitialize', 's');
$pub->sync;
has_recorded('s resynced, s reinitialized, s initialized', 'mending');

$pub->pause_subscription;
$pub->call('resume_subscription', 's');
has_recorded('s paused, s resumed', 'a pause');

$pub->pause_capture;
$pub->sql($pub->slot_query('pg_drop_replication_slot(slot_name)'));
$pub->call('resume_capture');
$pub->sync;
like(detail('gap'), qr/slot/, 'a gap, with its cause');

$pub->call('drop_subscription', 's');
my $everything = 'SELECT * FROM replicate.history ORDER BY at';
my $history = $pub->sql($everything);
like($history, qr/\|s\|created\|.*\|s\|dropped\|/s, 'the events outlive their subscription');
crash($publisher);
is($pub->sql($everything), $history, 'and a crash');

$pub->sql("SELECT replicate.log_event('s', 'paused', g::text) FROM generate_series(1, 10050) g");
is($pub->sql('SELECT count(*), min(detail::int) FROM replicate.history'),
	'10000|51', 'only the last 10,000 are kept');

done_testing();
