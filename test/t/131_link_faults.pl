# A link that drops or goes silent in mid-transaction, and a subscriber that only takes long.
use strict;
use warnings FATAL => 'all';

use Replicate::Backlog;
use Replicate::Drift;
use Replicate::Link;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'replicate.link_timeout = 2s');
my $subscriber = start_subscriber();
my $link = Replicate::Link->new($subscriber);

# A transaction that arrives twice shows in the journal, which has no key.
my ($pub, $sub) = database_pair($publisher, $subscriber, 'faults',
	'CREATE TABLE item (id int PRIMARY KEY, note text); CREATE TABLE journal (n int, note text)');
$pub->publish;

sub write_rows
{
	my ($count) = @_;
	return $pub->sql(
		"INSERT INTO journal SELECT g, repeat(md5(g::text), 32) FROM generate_series(1, $count) g");
}

sub last_event
{
	return $pub->sql('SELECT max(id) FROM replicate.history');
}

sub errors_since
{
	my ($event) = @_;
	return $pub->sql("SELECT detail FROM replicate.history WHERE id > $event AND detail <> ''");
}

write_rows(2000);
$link->silence(after => 1_000_000);
$pub->subscribe($link->dsn($sub));
$link->wait_for_fault;
$pub->wait_for_state('retrying');
like(errors_since(0), qr/has gone silent/, 'silence during the first copy is named');
$link->restore(only_new => 1);
converges($pub, $sub, 'and the copy is made again, although the old session lingers');

for my $case (
	[ 'in a batch', 500, after => 100_000 ],
	[ 'in a large transaction', $BULK_ROWS, after => 10_000_000 ],
	[ 'before the answer to a commit', 1, losing => qr/COMMIT\0/ ])
{
	my ($when, $rows, @fault) = @$case;

	$link->cut(@fault);
	write_rows($rows);
	$link->wait_for_fault;
	$pub->wait_for_state('retrying');
	like($pub->status('last_error'), qr/connect/, "a drop $when is named");
	$link->restore;
	converges($pub, $sub, 'and it is delivered once');
	$pub->sql('TRUNCATE journal');
	$pub->sync;
}

# As when a firewall forgets a connection: others get through.
my $event = last_event();
$link->silence(after => 100_000);
write_rows(500);
$link->wait_for_fault;
$link->restore(only_new => 1);
$pub->wait_for("SELECT waiting_for = 'the network' FROM replicate.status");
converges($pub, $sub, 'a connection that alone goes silent is replaced');
like(errors_since($event), qr/has gone silent/, 'which the history names');

# Its session there holds the position, and with it delivery.
$sub->sql(q{INSERT INTO item VALUES (1, 'stray')});
$link->silence(after => qr/subscriber_positions WHERE token = \$1 FOR UPDATE/);
my $caller = $pub->start_sql(resync_call());
$link->wait_for_fault;
$link->restore(only_new => 1);
ok(!$caller->finish, 'a resync whose link goes silent fails');
is(resync($pub), 'item 0 1 0', 'and is not in the way of the next');

# Waits until the agent's session has been at one statement for longer than the timeout.
sub outlast_timeout
{
	my ($wait_event) = @_;
	return $sub->wait_for(
		"SELECT count(*) > 0 FROM pg_stat_activity
		  WHERE wait_event = '$wait_event' AND query_start < now() - interval '3.5 s'");
}

# One database for each way of being slow, so that they take their time together.
$sub->sql('CREATE ROLE lonely LOGIN SUPERUSER');
my %slow = map { $_ => Replicate::Database->create($subscriber, $_) } qw(locked busy full_up);
$pub->subscribe($slow{$_}->dsn . ' user=lonely', name => $_) for sort keys %slow;
$pub->sync($_) for keys %slow;
$slow{busy}->sql(
	q{
	CREATE TABLE gate (is_open boolean);
	CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
		WHILE NOT EXISTS (TABLE public.gate) LOOP PERFORM pg_sleep(0.05); END LOOP; RETURN NULL; END $$;
	CREATE TRIGGER dawdle AFTER INSERT ON journal EXECUTE FUNCTION dawdle();
	ALTER TABLE journal ENABLE REPLICA TRIGGER dawdle});
$pub->call('resume_subscription', 'busy');
$pub->sync('busy');
my @locks = map { $slow{$_}->session('BEGIN; LOCK journal') } qw(locked full_up);
$sub->sql('ALTER DATABASE full_up ALLOW_CONNECTIONS false');
$event = last_event();
write_rows(1);
outlast_timeout($_) for qw(relation PgSleep);
ok( $pub->wait_for(
		"SELECT count(*) = 2 FROM replicate.status
		  WHERE (subscription, true) IN (('locked', waiting_for ~ '^a lock on public.journal'),
		                                 ('full_up', waiting_for ~ 'not currently accepting'))"),
	'the status says what is waited for');
$_->quit for @locks;
$sub->sql('ALTER DATABASE full_up ALLOW_CONNECTIONS true');
$slow{busy}->sql('INSERT INTO gate VALUES (true)');
$pub->sync($_) for keys %slow;
is(errors_since($event), '', 'a subscriber that is locked, busy or admits nobody is not cut off');
$pub->call('drop_subscription', $_) for keys %slow;

# Another release of the extension.
$sub->sql('UPDATE replicate.subscriber_positions SET format = 2');
write_rows(1);
stops_with($pub, qr/have format 2, but this library reads format 1/, 'another format');
$pub->call('create_publication', 'empty', '{}');
fails_with($pub, $pub->subscribe_call($sub, name => 'more', publication => 'empty'),
	qr/format 2/, qr/release/, 'it is named to a new subscription too');
$sub->sql('UPDATE replicate.subscriber_positions SET format = 1');
$pub->call('resume_subscription', 's');
converges($pub, $sub, 'nothing is lost by it', conflicts => 'extra');

done_testing();
