# While a resync runs, and after it is cancelled or crashes.
use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'interrupted', q{
	CREATE TABLE item (id int PRIMARY KEY, note text);
	INSERT INTO item SELECT g, 'note' FROM generate_series(1, 1000) g;
});

# Damages 100 rows. In whatever order they are mended, the 50th waits for the returned session.
sub damage_with_gate
{
	my ($note) = @_;

	$sub->sql(
		"UPDATE item SET note = '$note' WHERE id BETWEEN 1 AND 100; SELECT setval('mended', 1)");
	return $sub->session('SELECT pg_advisory_lock(1)');
}

$sub->sql(
	q{
	CREATE SEQUENCE mended;
	CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql AS $$
	BEGIN
		IF nextval('public.mended') > 50 THEN
			PERFORM pg_advisory_xact_lock_shared(1);
		END IF;
		RETURN NEW;
	END $$;
	CREATE TRIGGER gate BEFORE INSERT OR UPDATE ON item
		FOR EACH ROW WHEN (NEW.id <= 100) EXECUTE FUNCTION gate();
	ALTER TABLE item ENABLE REPLICA TRIGGER gate;
});
my $call = resync_call('batch_size => 10');

my $gate = damage_with_gate('watched');
my ($finish) = in_background($pub, $call);
$sub->blocked_pid;
is($pub->status('state'), 'resyncing', 'the status says so');
is($pub->sql('SELECT subscription, operation, object, rows_done > 0 FROM replicate.progress'),
	's|resync|public.item|t', 'it shows its progress');
is($sub->sql("SELECT count(*), count(*) FILTER (WHERE note = 'watched') FROM item"),
	'1000|60', "the subscriber's table is readable and whole");
is($pub->error("SET lock_timeout = '1s'; UPDATE item SET note = 'meanwhile' WHERE id % 2 = 0"),
	'', "the publisher's rows can be written");
my ($finish_other) = in_background($pub, $call);
$gate->quit;
$_->() for $finish, $finish_other;
is_mended($pub, $sub, 'neither newer changes nor a second resync are undone');

my $callers =
  "FROM pg_stat_activity WHERE query ~ 'replicate[.]resync' AND pid <> pg_backend_pid()";
my %faults = (
	'a cancel' => sub { $pub->sql("SELECT pg_cancel_backend(pid) $callers") },
	'the end of its session' => sub { $pub->sql("SELECT pg_terminate_backend(pid) $callers") },
	'a crash of the publisher' => sub { crash($publisher) },
	'a crash of the subscriber' => sub { crash($subscriber) });

for my $fault (sort keys %faults)
{
	$gate = damage_with_gate($fault);
	my $client = $pub->start_sql($call);
	$sub->blocked_pid;
	$faults{$fault}->();
	ok(!$client->finish, "$fault ends the call");
	$gate->quit;

	$pub->sql("UPDATE item SET note = 'after $fault' WHERE id = 500");
	$pub->sync;
	is($sub->sql('SELECT note FROM item WHERE id = 500'), "after $fault", 'delivery goes on');
	is($pub->status('state, (SELECT count(*) FROM replicate.progress)'),
		'replicating|0', 'nothing shows as running');

	my $left = $sub->sql("SELECT count(*) FROM item WHERE note = '$fault'");
	is(resync($pub), "item 0 0 $left", 'another resync does the rest');
	is_mended($pub, $sub, 'both sides are equal');
	is( $pub->sql(
			"SELECT count(DISTINCT key) FROM replicate.conflicts WHERE local_row->>'note' = '$fault'"
		),
		100,
		'every replaced row was kept');
}

$sub->sql("UPDATE item SET note = 'rolled back' WHERE id = 1");
$pub->sql("BEGIN; $call; ROLLBACK");
ok( $pub->wait_for(
		"SELECT count(*) = 1 FROM replicate.conflicts WHERE local_row->>'note' = 'rolled back'"),
	"a replaced row is kept even if the caller's transaction rolls back");

done_testing();
