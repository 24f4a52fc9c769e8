# A switchover that is interrupted at any step can be finished or undone, and never leaves two writers.
use strict;
use warnings FATAL => 'all';

use Replicate::Roles;
use Replicate::Test;
use Test::More;

my ($pub, $sub) =
  replicated_pair(start_publisher('east'), start_publisher('west'), 'ledger', $LEDGER);
$sub->sql('CREATE EXTENSION replicate');
my (@sessions, $call, $writers);

# Each step writes a table that none before it does.
sub hold
{
	my ($db, $table) = @_;

	push @sessions, $db->session("BEGIN; LOCK replicate.$table IN SHARE MODE");
	return $sessions[-1];
}

sub wait_until_held
{
	my ($db, $table) = @_;

	return $db->wait_for(
		"SELECT count(*) > 0 FROM pg_locks WHERE relation = 'replicate.$table'::regclass AND NOT granted"
	);
}

sub start_switchover
{
	local $ENV{PGAPPNAME} = 'switchover';
	return $call = $pub->start_sql(runbook('switchover', ny1 => $pub));
}

my %run_until = (
	prepared => sub {
		hold($pub, 'fences');
		start_switchover();
		wait_until_held($pub, 'fences');
	},
	draining => sub {
		my $lock = hold($pub, 'fences');
		start_switchover();
		wait_until_held($pub, 'fences');
		push @sessions, $pub->session('BEGIN; INSERT INTO line DEFAULT VALUES');
		$lock->query_safe('COMMIT');
		$pub->wait_for(runbook('state'), 'p|draining|s');
	},
	'handing over' => sub {
		hold($sub, 'takeovers');
		start_switchover();
		wait_until_held($sub, 'takeovers');
	},
	'taken over' => sub {
		hold($pub, 'dropped_subscriptions');
		start_switchover();
		wait_until_held($pub, 'dropped_subscriptions');
	});

sub signal_call
{
	my ($function) = @_;

	return $pub->sql(
		"SELECT $function(pid) FROM pg_stat_activity WHERE application_name = 'switchover'");
}

my %interrupt = (
	cancel => sub { signal_call('pg_cancel_backend') },
	'lost session' => sub { signal_call('pg_terminate_backend') },
	'publisher crash' => sub { crash($pub->{node}) },
	'subscriber crash' => sub { $sub->{node}->stop('immediate') });

sub begin_scenario
{
	my ($step) = @_;

	$writers = start_writers($pub);
	wait_for_writes($writers);
	return $run_until{$step}->();
}

sub release
{
	$_->{run}->kill_kill for splice @sessions;
	return;
}

sub writable_sides
{
	return takes_writes($pub) . takes_writes($sub);
}

sub end_scenario
{
	my ($name, $has_switched) = @_;

	is(writable_sides(), $has_switched ? '01' : '10', "$name: one side takes writes");
	($pub, $sub) = ($sub, $pub) if $has_switched;
	push @$writers, @{ start_writers($pub) };
	wait_for_writes($writers);
	my ($committed) = stop_writers($writers);
	is_deeply(lost_rows($pub, $committed), [], "$name: no committed row is lost");
	return converges($pub, $sub, "$name: both are equal");
}

# Before this, the subscriber is like any other, and has no fence.
$pub->sql(runbook('switchover', ny1 => $pub));
($pub, $sub) = ($sub, $pub);

for my $case (
	[ 'prepared', 'lost session', '10', 'undo' ],
	[ 'draining', 'publisher crash', '00', 'undo' ],
	[ 'draining', 'lost session', '00', 'finish' ],
	[ 'handing over', 'publisher crash', '00', 'undo' ],
	[ 'handing over', 'lost session', '00', 'finish' ],
	[ 'taken over', 'publisher crash', '01', 'finish' ])
{
	my ($step, $interruption, $sides, $remedy) = @$case;
	my $name = "$step, $interruption, $remedy";

	begin_scenario($step);
	$interrupt{$interruption}->();
	ok(!$call->finish, "$name: the call fails");
	is(writable_sides(), $sides, "$name: at most one side takes writes");
	$sub->wait_for("SELECT count(*) = 0 FROM pg_locks WHERE NOT granted")
	  if $step eq 'handing over';
	release();
	$pub->sql($remedy eq 'undo' ? runbook('cancel') : runbook('switchover', ny1 => $pub));
	end_scenario($name, $remedy eq 'finish');
}

begin_scenario('draining');
fails_with($pub, runbook('cancel'), qr/another session/, qr/Wait/, 'calls take turns');
$interrupt{cancel}->();
ok(!$call->finish, 'a call can be cancelled');
release();
end_scenario('which undoes it', 0);

begin_scenario('taken over');
$interrupt{'lost session'}->();
$call->finish;
release();
for my $function (qw(resume_subscription drop_subscription))
{
	fails_with($pub, "SELECT replicate.$function('s')",
		qr/under way/, qr/cancel_switchover/, "$function is refused meanwhile");
}
fails_with($pub, runbook('force'), qr/had taken over/, qr/go back/, 'it is too late to undo');
end_scenario('too late', 1);

begin_scenario('handing over');
$interrupt{'subscriber crash'}->();
$call->finish;
release();
fails_with($pub, runbook('cancel'), qr/may have taken over/, qr/force/,
	'no undoing while in doubt');
fails_with($pub, 'DELETE FROM line',
	qr/under way/, qr/cancel_switchover\('s'\)/, 'writers are told what to do');
$pub->sql(runbook('force'));
$sub->{node}->start;
end_scenario('forced', 0);

# A transaction that was writing when the fence came is delivered whole, with its DDL.
begin_scenario('prepared');
my $migration =
  $pub->session('BEGIN; CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1)');
$sessions[0]->query_safe('COMMIT');
$pub->wait_for(runbook('state'), 'p|draining|s');
$migration->query_safe('COMMIT');
$migration->quit;
ok($call->finish, 'a switchover waits for DDL');
release();
$sub->sql('INSERT INTO late VALUES (2)');
end_scenario('late DDL', 1);

# The subscriber loses transactions that the publisher has seen it apply.
begin_scenario('prepared');
$sub->{node}->backup('prepared');
wait_for_writes($writers);
hold($pub, 'subscription_settings');
$sessions[0]->query_safe('COMMIT');
wait_until_held($pub, 'subscription_settings');
restore($sub->{node}, 'prepared');
release();
ok(!$call->finish, 'a subscriber that has gone back does not take over');
end_scenario('gone back', 0);

done_testing();
