# One database of a test server. Unless told otherwise, the methods that call the extension mean
# publication "p" and subscription "s".
package Replicate::Database;

use strict;
use warnings FATAL => 'all';

use Carp;
use IPC::Run;
use PostgreSQL::Test::Utils;
use Replicate::Poller;
use Replicate::Wait qw(wait_until);

# A failed test must leave no client behind.
my @clients;
END { local $? = 0; $_->kill_kill for @clients; }

sub new
{
	my ($class, $node, $name) = @_;
	return bless { node => $node, name => $name }, $class;
}

sub create
{
	my ($class, $node, $name) = @_;
	$node->safe_psql('postgres', "CREATE DATABASE $name");
	return $class->new($node, $name);
}

sub dsn
{
	my ($self) = @_;
	return $self->{node}->connstr . " dbname=$self->{name}";
}

# Runs a script and returns its output. Dies if it fails.
sub sql
{
	my ($self, $sql) = @_;
	my ($status, $output, $messages) = $self->_psql($sql);

	croak "$messages\nwhile running: " . substr($sql, 0, 2000) if $status;
	return $output;
}

# Runs a script and returns its messages if it fails, or else ''.
sub error
{
	my ($self, $sql) = @_;
	my ($status, undef, $messages) = $self->_psql($sql);

	return $status ? $messages : '';
}

sub _psql
{
	my ($self, $sql) = @_;

	# Later than the time-out of wait_for_sync, which says more.
	return $self->{node}
	  ->psql($self->{name}, $sql, timeout => $PostgreSQL::Test::Utils::timeout_default + 10);
}

# Waits until a query returns the expected text: by default, true.
sub wait_for
{
	my ($self, $query, $expected) = @_;
	my $poller = Replicate::Poller->new($self, $query);
	my $seen;

	return wait_until(
		sub { "$query\nwhich last returned: $seen" },
		sub { ($seen = $poller->poll) eq ($expected // 't') });
}

# Runs a script in a session that stays open, to hold a transaction or a lock.
sub session
{
	my ($self, $sql) = @_;
	my $session = $self->{node}->background_psql($self->{name});

	$session->query_safe($sql);
	return $session;
}

# Starts a client program. Returns its IPC::Run harness, whose finish() tells whether it succeeded.
sub start
{
	my ($self, @command) = @_;

	push @clients, IPC::Run::start([ @command, $self->dsn ], '<', '/dev/null');
	return $clients[-1];
}

# Starts statements that may block, each in a transaction of its own.
sub start_sql
{
	my ($self, @statements) = @_;
	return $self->start(qw(psql -Xq -v ON_ERROR_STOP=1), map { ('-c', $_) } @statements);
}

sub init_pgbench
{
	my ($self) = @_;
	$self->start(qw(pgbench -i -q))->finish or croak 'pgbench failed';
	return;
}

# Starts pgbench, to run until it is stopped.
sub start_pgbench
{
	my ($self, @options) = @_;

	local $ENV{PGAPPNAME} = 'pgbench';
	return $self->start(qw(pgbench -n -c 3 -T 3600), @options);
}

# Returns when none of its sessions can commit any more.
sub stop_pgbench
{
	my ($self, $pgbench) = @_;

	$pgbench->kill_kill;
	return $self->wait_for(
		"SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgbench'");
}

# Waits until pgbench's history has grown by so many transactions.
sub wait_for_history
{
	my ($self, $count) = @_;
	my $goal = $self->sql("SELECT count(*) + $count FROM pgbench_history");

	return $self->wait_for("SELECT count(*) >= $goal FROM pgbench_history");
}

# The row count and digest of each table, by name. A distributor stands for its publisher.
sub contents
{
	my ($self) = @_;
	return $self->{publisher}->contents if $self->{publisher};
	my $listing = $self->sql(slurp_file('test/lib/contents.sql'));

	return { $listing =~ /^(.+?)\|(\d+ rows, digest -?\d+)$/msg };
}

# call(FUNCTION, ARGUMENTS...): calls a function of the extension with text arguments.
sub call
{
	my ($self, $function, @arguments) = @_;
	return $self->sql("SELECT replicate.$function(" . join(', ', map { "'$_'" } @arguments) . ')');
}

# OPTIONS are named arguments.
sub publish
{
	my ($self, %options) = @_;
	my $arguments = join ', ', "'p'", map { "$_ => '$options{$_}'" } sort keys %options;

	return $self->sql("SELECT replicate.create_publication($arguments)");
}

# The statement that subscribes a database or a connection string. OPTIONS are named arguments.
sub subscribe_call
{
	my ($self, $target, %options) = @_;
	my %arguments =
	  (name => 's', publication => 'p', dsn => ref $target ? $target->dsn : $target, %options);

	return
	  'SELECT replicate.create_subscription('
	  . join(', ', map { "$_ => '$arguments{$_}'" } sort keys %arguments) . ')';
}

sub subscribe
{
	my ($self, @arguments) = @_;
	return $self->sql($self->subscribe_call(@arguments));
}

sub sync_call
{
	my ($self, $name) = @_;
	return sprintf "SELECT replicate.wait_for_sync('%s', '%d s')", $name // 's',
	  $PostgreSQL::Test::Utils::timeout_default;
}

sub sync
{
	my ($self, $name) = @_;
	return $self->sql($self->sync_call($name));
}

# Runs a script while capture is paused, so that its transactions arrive together.
sub backlog
{
	my ($self, $sql) = @_;

	$self->pause_capture;
	$self->sql($sql);
	return $self->call('resume_capture');
}

sub pause_capture
{
	my ($self) = @_;

	$self->call('pause_capture');
	return $self->wait_for($self->slot_query('NOT active'));
}

sub pause_subscription
{
	my ($self) = @_;

	$self->call('pause_subscription', 's');
	return $self->wait_for_state('paused');
}

sub status
{
	my ($self, $columns) = @_;
	return $self->sql("SELECT $columns FROM replicate.status WHERE subscription = 's'");
}

sub wait_for_state
{
	my ($self, $state) = @_;
	my $poller =
	  Replicate::Poller->new($self, "SELECT state FROM replicate.status WHERE subscription = 's'");

	return wait_until(sub { "state $state; the status is " . $self->status('*') },
		sub { $poller->poll eq $state });
}

# The query for columns of this database's slot.
sub slot_query
{
	my ($self, $columns) = @_;
	return "SELECT $columns FROM pg_replication_slots WHERE database = '$self->{name}'";
}

# Waits for a worker, such as 'log reader', and returns its process ID.
sub worker_pid
{
	my ($self, $kind) = @_;
	my $query = "SELECT min(pid) FROM pg_stat_activity WHERE backend_type = 'replicate $kind'"
	  . ($kind eq 'launcher' ? '' : ' AND datname = current_database()');

	return wait_until("the $kind", sub { $self->sql($query) });
}

# The process IDs of the launcher and of this database's workers.
sub worker_pids
{
	my ($self) = @_;
	return map { $self->worker_pid($_) } 'launcher', 'manager', 'log reader', 'queue writer',
	  'agent';
}

# Waits until this database has no slot and no worker.
sub wait_for_no_trace
{
	my ($self) = @_;

	$self->wait_for($self->slot_query('count(*) = 0'));
	return $self->wait_for(
		"SELECT count(*) = 0 FROM pg_stat_activity
		  WHERE backend_type LIKE 'replicate %' AND datname = current_database()");
}

# Waits until a session of this database waits for a lock, and returns its process ID.
sub blocked_pid
{
	my ($self) = @_;
	my $query = "SELECT min(pid) FROM pg_stat_activity
	              WHERE wait_event_type = 'Lock' AND datname = current_database()";

	return wait_until('a blocked session', sub { $self->sql($query) });
}

1;
