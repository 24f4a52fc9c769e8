# The faults that can strike at any moment, also while another is being mended.
#
# Each takes the bank, and returns when servers and links are up again. None excuses a repair.
package Soak::Blows;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use PostgreSQL::Test::Utils;
use Replicate::Test;

our @EXPORT = qw(%BLOWS kill_process try_statement worker);

my $session = "backend_type = 'client backend' AND application_name LIKE 'replicate%'";

# The condition on pg_stat_activity for a kind of worker.
sub worker
{
	my ($kind) = @_;
	return "backend_type = 'replicate $kind'";
}

# Applies an expression to a random process that meets a condition. Returns the value, if there is one.
sub _pick
{
	my ($node, $expression, $condition) = @_;
	return $node->safe_psql('postgres',
		"SELECT $expression FROM (SELECT pid FROM pg_stat_activity WHERE $condition ORDER BY random() LIMIT 1) p"
	);
}

# For a server that may be down. Its psql could be gone before it is given any input.
sub try_statement
{
	my ($node, $sql) = @_;
	return $node->psql('postgres', '', extra_params => [ '-c', $sql ], stderr => \my $refusal);
}

# Unlike crash(), this copes with a process that leaves by itself at the same moment.
sub kill_process
{
	my ($bank, $side, $condition) = @_;
	my $node = $bank->{$side};
	my $offset = -s $node->logfile;

	wait_until(
		"a process with $condition to be killed",
		sub {
			my $pid = _pick($node, 'pid', $condition) or return;

			kill 'KILL', $pid;
			wait_until("process $pid to go", sub { !kill 0, $pid });

			# The postmaster has logged the exit by the time that it answers.
			try_statement($node, 'SELECT');
			return slurp_file($node->logfile, $offset) =~ /\(PID $pid\) was terminated by signal 9/;
		});
	$node->wait_for_log(qr/ready to accept connections/, $offset);
	return $bank->start_clients($side);
}

# Unlike kill -9, this leaves the other processes running.
sub _terminate
{
	my ($bank, $side, $condition) = @_;

	return wait_until("a process with $condition",
		sub { _pick($bank->{$side}, 'pg_terminate_backend(pid)', $condition) eq 't' });
}

sub _crash_server
{
	my ($bank, $side) = @_;

	crash($bank->{$side});
	return $bank->start_clients($side);
}

sub _break_link
{
	my ($bank, $fault, $trigger, @restore_options) = @_;

	# Only push subscription "double" has streams.
	my $side = $trigger->[1] =~ /shares/ || rand 3 > 1 ? 'subscriber' : 'publisher';
	my $link = $bank->{link_to}{$side};

	$link->$fault(@$trigger);
	$link->wait_for_fault;
	return $link->restore(@restore_options);
}

sub _some_bytes
{
	return [ after => 1 + int rand 30_000 ];
}

our %BLOWS = (
	'crash the publisher' => sub { _crash_server(@_, 'publisher') },
	'crash the subscriber' => sub { _crash_server(@_, 'subscriber') },
	'kill a writing session' =>
	  sub { kill_process(@_, 'publisher', "application_name = 'pgbench'") },
	'kill an applying session' => sub { kill_process(@_, 'subscriber', $session) },
	'terminate a worker' => sub { _terminate(@_, 'publisher', "backend_type LIKE 'replicate %'") },
	'terminate an applying session' => sub { _terminate(@_, 'subscriber', $session) },
	'cut the link' => sub { _break_link(@_, 'cut', _some_bytes()) },
	'cut the link at a commit' => sub { _break_link(@_, 'cut', [ losing => qr/COMMIT/ ]) },
	'cut the link after a commit' => sub { _break_link(@_, 'cut', [ after => qr/COMMIT/ ]) },
	'cut the link between streams' =>
	  sub { _break_link(@_, 'cut', [ after => qr/INSERT INTO replicate.subscriber_shares/ ]) },
	'kill the pull agent' => sub { kill_process(@_, 'subscriber', worker('pull agent')) },
	'stall the link' => sub { _break_link(@_, 'silence', _some_bytes()) },
	'stall the link for good' => sub { _break_link(@_, 'silence', _some_bytes(), only_new => 1) });

for my $kind ('launcher', 'manager', 'log reader', 'queue writer', 'agent')
{
	$BLOWS{"kill the $kind"} = sub { kill_process(@_, 'publisher', worker($kind)) };
}

1;
