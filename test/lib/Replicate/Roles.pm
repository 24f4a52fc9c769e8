# Changing roles: a load that follows the publisher, and the commands of the runbook.
package Replicate::Roles;

use strict;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';
use IPC::Run;
use PostgreSQL::Test::Utils;
use Replicate::Wait qw(wait_until);

our @EXPORT = qw($LEDGER runbook notices start_writers wait_for_writes stop_writers lost_rows
  takes_writes);

# Keys from sequences, a table without a key, in which a doubled row shows, and a contended row.
our $LEDGER = q{
    CREATE TABLE entry (id bigserial PRIMARY KEY, tag text UNIQUE);
    CREATE TABLE line (id int GENERATED ALWAYS AS IDENTITY, entry bigint REFERENCES entry);
    CREATE TABLE total (id int PRIMARY KEY, entries int);
    INSERT INTO total VALUES (1, 0);
};

# runbook(NAME, HOST => DATABASE...): a command of the runbook, for publication "p" and subscription "s".
sub runbook
{
	my ($name, %hosts) = @_;
	my @names = qw(own switchover state cancel force positions promote rejoin unsent prepare adopt
	  password discard);
	my %command;
	@command{@names} = my @all =
	  slurp_file('docs/runbook-switchover.md') =~ /^```sql\n(.*?)^```/msg;

	croak 'the runbook has commands that are not known here' if @all != @names;
	return $command{$name} =~ s/'delaware'/'s'/gr =~ s/'sales'/'p'/gr =~
	  s/host=(\w+) dbname=bank/$hosts{$1}->dsn/ger;
}

# Runs a script and returns its notices and warnings. Dies if it fails.
sub notices
{
	my ($db, $sql) = @_;

	$db->{node}->psql($db->{name}, $sql, stderr => \my $messages, on_error_die => 1);
	return $messages;
}

my @running;
END { local $? = 0; $_->kill_kill for @running; }

# Starts a client for each database. It tries transactions on the ledger without end, and logs the
# tags of those that have committed and the errors of the others.
sub start_writers
{
	my (@databases) = @_;
	my $script = <<~'SQL';
		WITH e AS (INSERT INTO entry (tag) VALUES (gen_random_uuid()) RETURNING id, tag),
		     l AS (INSERT INTO line (entry) SELECT id FROM e),
		     t AS (UPDATE total SET entries = entries + 1)
		SELECT 'committed ' || tag FROM e, pg_sleep(0.002); SELECT FROM pg_sleep(0.003);
		SQL
	my @writers;

	for my $db (@databases)
	{
		my $log = PostgreSQL::Test::Utils::tempdir() . '/log';

		append_to_file($log, '');
		push @running,
		  IPC::Run::start(
			[
				'bash',
				'-c',
				'PGAPPNAME=writer exec psql -XqAt -v VERBOSITY=sqlstate "$1" < <(yes "$2") >>"$3" 2>&1',
				'bash',
				$db->dsn,
				$script,
				$log
			]);
		push @writers, { db => $db, log => $log, client => $running[-1] };
	}
	return \@writers;
}

sub _committed
{
	my ($writers) = @_;

	return map { slurp_file($_->{log}) =~ /^committed (\S{36})$/mg } @$writers;
}

sub wait_for_writes
{
	my ($writers) = @_;
	my $goal = 20 + (() = _committed($writers));

	return wait_until('writes', sub { (() = _committed($writers)) >= $goal });
}

# Returns the tags that clients were told have committed, and the SQLSTATEs that they have seen.
sub stop_writers
{
	my ($writers) = @_;

	$_->{client}->kill_kill for @$writers;
	$_->{db}
	  ->wait_for("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'writer'")
	  for @$writers;
	my %states = map { $_ => 1 } map { slurp_file($_->{log}) =~ /ERROR: +(\w{5})/g } @$writers;
	return ([ _committed($writers) ], join ' ', sort keys %states);
}

# Those of the tags that a database lacks.
sub lost_rows
{
	my ($db, $tags) = @_;
	my %is_present = map { $_ => 1 } split /\n/, $db->sql('SELECT tag FROM entry');

	return [ grep { !$is_present{$_} } @$tags ];
}

# Returns 1, or 0 if a fence is in the way.
sub takes_writes
{
	my ($db) = @_;
	my $error = $db->error('UPDATE total SET entries = entries');

	croak $error if $error && $error !~ /cannot write to table "total" here/;
	return $error ? 0 : 1;
}

1;
