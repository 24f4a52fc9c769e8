# A pull subscriber that is away, crashes or is copied, and a link that fails.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Disaster;
use Replicate::Link;
use Replicate::Pull;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'replicate.dedicated_agents = 0');
my $subscriber = start_puller();
my ($pub, $sub) = pull_pair($publisher, $subscriber, 'bank', $BANK);
my $link = Replicate::Link->new($publisher);
$pub->publish;
pull($sub, $link->dsn($pub) . ' connect_timeout=2');

# The link fails in the middle of a transaction.
my $filled = 0;
for my $fault (qw(cut silence))
{
	$link->$fault(after => 300_000);
	$pub->sql(
		"INSERT INTO filler SELECT g, md5(g::text) FROM generate_series($filled + 1, $filled + 30000) g"
	);
	$link->wait_for_fault;
	configure($_, 'replicate.link_timeout', '2 s') for $publisher, $subscriber;
	$sub->wait_for_state('retrying');
	like($sub->status('last_error'), qr/the distributor/, "$fault: the subscriber notices");
	ok(wait_for_reason($pub, qr/its subscriber to connect/), "$fault: so does the distributor");
	is($pub->status('state, pending_commands'), 'retrying|30000',
		"$fault: which keeps the backlog");
	is($sub->sql('SELECT count(*) FROM filler'), $filled, "$fault: no part of it shows");
	configure($_, 'replicate.link_timeout') for $publisher, $subscriber;
	$link->restore(only_new => 1);
	$filled += 30000;
	$sub->sync;
	catches_up($pub, $sub, "$fault: it is delivered once");
}

# The distributor would take an agent that is ended in the middle of dialing for a fault.
my $lock = $pub->session('BEGIN; LOCK replicate.subscription_settings');
my $since = $pub->sql('SELECT now()');
$sub->sql('SELECT pg_terminate_backend(' . $sub->worker_pid('pull agent') . ')');
$pub->wait_for(
	"SELECT count(*) > 0 FROM pg_stat_activity
	  WHERE wait_event_type = 'Lock' AND backend_type = 'client backend' AND backend_start > '$since'");
my $dialer = $sub->worker_pid('pull agent');
$sub->error("SELECT replicate.wait_for_sync('s', '300 ms')");
is($sub->worker_pid('pull agent'), $dialer, 'a call that needs the link lets the agent finish dialing');
$lock->quit;
$sub->sync;

# Calls while the distributor cannot be reached.
$link->cut;
fails_with($sub, "SELECT replicate.$_", qr/distributor/, qr/\S/, "$_ names the outage")
  for "validate('s')", "alter_subscription('s', on_conflict => 'stop')";
like(
	$sub->error("SELECT replicate.wait_for_sync('s', '500 ms')"),
	qr/timed out.*It is retrying.*distributor/s,
	'wait_for_sync times out with the cause');
$sub->sql(
	"SELECT replicate.resume_subscription('s'); SELECT replicate.pause_subscription('s');" x 51);
is($sub->status('state'), 'paused', 'it can be paused all the same');
$link->restore;
ok($pub->wait_for_state('paused'), 'of which the distributor hears later');
$sub->call('resume_subscription', 's');

# The next call can come before the agent has told the distributor.
$link->cut;
$sub->call('pause_subscription', 's');
$sub->wait_for('SELECT last_error IS NOT NULL FROM replicate.pull_state');
$sub->wait_for(
	"SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_type = 'replicate pull agent'");
$link->restore;
is($sub->error("SELECT replicate.resume_subscription('s')"), '', 'a resume overtakes a pause');
pulls_all($pub, $sub, 'and delivery goes on');

# Another release on either side.
for my $side ($pub, $sub)
{
	my $protocol = 'CREATE OR REPLACE FUNCTION replicate.pull_protocol() RETURNS int RETURN';

	$side->sql("$protocol 2");
	$sub->sql('SELECT pg_terminate_backend(' . $sub->worker_pid('pull agent') . ')')
	  if $side == $sub;
	stops_with($sub, qr/speaks pull protocol \d, but/, 'an incompatible version');
	$side->sql("$protocol 1");
	$sub->sync;
}

# Each side crashes under load, and backups are taken meanwhile.
my $load = start_load($pub);
$_->backup('base') for $publisher, $subscriber;
my $dump = PostgreSQL::Test::Utils::tempdir . '/dump';
$sub->start('pg_dump', '--format=custom', "--file=$dump")->finish or die 'pg_dump failed';
crash($subscriber);
more_rows($sub);
$pub->stop_pgbench($load);
crash($publisher);
$pub->sql("UPDATE branch SET name = 'after the crash'");
$sub->sync;
catches_up($pub, $sub, 'nothing is lost or doubled by crashes');

# Backups become subscribers of their own.
my $copy = Replicate::Database->new(start_copy($subscriber, 'base', 'copy'), 'bank');
stops_with($copy, qr/copy of the subscriber/, 'a copy of the subscriber');

# One that is resumed shuts the original out, until that is resumed in turn.
my $heir = Replicate::Database->new(start_copy($subscriber, 'base', 'heir'), 'bank');
for my $case ([ $heir, $sub ], [ $sub, $heir ])
{
	my ($winner, $loser) = @$case;

	$winner->call('resume_subscription', 's');
	$pub->sql("UPDATE branch SET name = name || '!'");
	pulls_all($pub, $winner, 'the subscriber that was last resumed gets the rows');
	stops_with($loser, qr/taken over by a copy/, 'the other');
}
$_->call('drop_subscription', 's') for $copy, $heir;
$heir->{node}->stop;
my $twin = Replicate::Database->new(start_copy($publisher, 'base', 'twin'), 'bank');
for my $case ([ copy => $copy ], [ twin => $twin ])
{
	my ($name, $db) = @$case;

	pull($db, $pub, name => $name, init => 'backup');
	catches_up($pub, $db, "init => 'backup' of the $name", $name);
	$db->call('drop_subscription', $name);
	$db->{node}->stop;
}
is($pub->sql('SELECT subscription FROM replicate.status'), 's', 'the original is left alone');

# A subscriber that is restored from a dump takes its subscription up again.
$subscriber->safe_psql('postgres', 'DROP DATABASE bank (FORCE)');
$sub = Replicate::Database->create($subscriber, 'bank');
$sub->start('pg_restore', '--exit-on-error', $dump, '--dbname')->finish or die 'pg_restore failed';
wait_for_reason($pub, qr/its subscriber/);
pull($sub, $link->dsn($pub), init => 'backup');
catches_up($pub, $sub, 'a restored dump goes on from its position');

# One that stays away for too long expires, and is mended when it is back.
$subscriber->stop;
$pub->sql("SELECT replicate.alter_publication('p', max_retention => '1 s'); DELETE FROM filler");
ok($pub->wait_for_state('expired'), 'a subscriber that stays away expires');
$pub->sql("SELECT replicate.alter_publication('p', max_retention => '1 day')");
$subscriber->start;
pulls_all($pub, $sub, 'and catches up when it returns');

$link->cut;
like(
	$sub->error("SELECT replicate.drop_subscription('s'); SELECT 1 / 0"),
	qr/WARNING: .*left on the distributor.*drop_subscription/s,
	'it can be dropped without the distributor');
is($sub->sql('SELECT count(*) FROM replicate.status'), 0, 'and is gone here');
wait_for_reason($pub, qr/its subscriber/);
pull($sub, $pub, init => 'nosync');
pulls_all($pub, $sub, 'a new subscription of that name replaces what it has left there');

done_testing();
