# Repeats a query in one session, since a new backend costs far more than most queries.
package Replicate::Poller;

use strict;
use warnings FATAL => 'all';

use IPC::Run;
use PostgreSQL::Test::Utils;

my $end_of_answer = '-- end of answer';

sub new
{
	my ($class, $db, $query) = @_;
	return bless { db => $db, query => $query }, $class;
}

# Returns what the sql() of the database would, which also has the last word on any failure.
sub poll
{
	my ($self) = @_;
	local $SIG{PIPE} = 'IGNORE';

	my $answer = eval { $self->_ask };
	return $answer if defined $answer;
	$self->_close;
	return $self->{db}->sql($self->{query});
}

sub _ask
{
	my ($self) = @_;

	$self->_open unless $self->{psql};
	${ $self->{output} } = '';
	${ $self->{input} } = "$self->{query}\n;DISCARD ALL;\n\\echo $end_of_answer\n";
	$self->{timer}->start($PostgreSQL::Test::Utils::timeout_default);
	$self->{psql}->pump until ${ $self->{output} } =~ /^\Q$end_of_answer\E\n/m;
	return ${ $self->{output} } =~ s/\n?\Q$end_of_answer\E\n//r;
}

sub _open
{
	my ($self) = @_;
	my $db = $self->{db};
	local %ENV = $db->{node}->_get_env;    ## no critic (ProtectPrivateSubs)

	@$self{qw(input output timer)} = (\(my $input = ''), \(my $output = ''), IPC::Run::timeout(1));
	$self->{timer}->interval($PostgreSQL::Test::Utils::timeout_default);
	$self->{psql} = IPC::Run::start(
		[
			$db->{node}->installed_command('psql'), qw(-XAtq -v ON_ERROR_STOP=1 -f - -d),
			$db->{node}->connstr($db->{name})
		],
		'<',
		$self->{input},
		'>',
		$self->{output},
		'2>',
		'/dev/null',
		$self->{timer});
	return;
}

sub _close
{
	my ($self) = @_;
	my $psql = delete $self->{psql} or return;
	local ($?, $@) = (0, '');
	local $SIG{PIPE} = 'IGNORE';

	${ $self->{input} } = '';
	return eval { $psql->finish; 1 } || $psql->kill_kill;
}

sub DESTROY
{
	my ($self) = @_;
	return $self->_close;
}

1;
