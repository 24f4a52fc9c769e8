# A network link to a test server that can be made to fail: a TCP proxy on the loopback interface.
#
#	my $link = Replicate::Link->new($subscriber);
#	$pub->subscribe($link->dsn($sub));
#	$link->silence(after => 100_000);
#	$link->wait_for_fault;
#	$link->restore;
package Replicate::Link;

use strict;
use warnings FATAL => 'all';

use Carp;
use IO::Select;
use IO::Socket::INET;
use IO::Socket::UNIX;
use POSIX ();
use Replicate::Wait qw(wait_until);
use Socket qw(IPPROTO_TCP TCP_NODELAY);
use Time::HiRes qw(sleep);

my @proxies;
END { local $? = 0; kill 'KILL', @proxies; }

sub new
{
	my ($class, $node) = @_;
	my $listener = IO::Socket::INET->new(LocalAddr => '127.0.0.1', Listen => 128)
	  or croak "could not listen: $!";
	my ($control, $commands) = IO::Socket->socketpair(AF_UNIX, SOCK_STREAM, PF_UNSPEC);
	my $pid = fork // croak "could not fork: $!";

	if ($pid == 0)
	{
		# The proxy must not run the test's END blocks, which stop the servers.
		local $SIG{PIPE} = 'IGNORE';
		local $SIG{__DIE__} = sub { print STDERR @_; POSIX::_exit(1) };
		close $control;
		_serve($listener, $commands, $node->host . '/.s.PGSQL.' . $node->port);
		POSIX::_exit(0);
	}
	push @proxies, $pid;
	return bless { control => $control, port => $listener->sockport }, $class;
}

# The connection string that reaches a database of the server through the link.
sub dsn
{
	my ($self, $db) = @_;
	return "host=127.0.0.1 port=$self->{port} dbname=$db->{name}";
}

# Closes every connection, and each new one. With "after => N" it does so once N more bytes have
# passed, in either direction; with "after => qr/TEXT/", once a packet that matches has; with
# "losing => qr/TEXT/", in place of forwarding such a packet.
sub cut
{
	my ($self, %options) = @_;
	return $self->_command('lose', $options{losing}) if $options{losing};
	return $self->_command('cut', $options{after} // 0);
}

# Keeps connections and accepts new ones, but forwards nothing, not even a close. Takes "after".
sub silence
{
	my ($self, %options) = @_;
	return $self->_command('silent', $options{after} // 0);
}

# Forwards again. With "only_new => 1" the present connections stay open and silent for ever.
sub restore
{
	my ($self, %options) = @_;
	return $self->_command('up', $options{only_new} ? 'only_new' : 0);
}

# Makes a round trip take at least so many milliseconds.
sub lengthen
{
	my ($self, $milliseconds) = @_;
	return $self->_command('delay', $milliseconds);
}

# Waits until a fault that was ordered with "after" has happened.
sub wait_for_fault
{
	my ($self) = @_;
	return wait_until('the link to fail', sub { $self->_command('state', 0) ne 'up' });
}

# Returns the link's state once the command has taken effect.
sub _command
{
	my ($self, @words) = @_;

	$self->{control}->say("@words");
	return ($self->{control}->getline // croak 'the proxy has ended') =~ s/\n//r;
}

# The rest runs in the proxy. Each end of a connection has a socket, a peer, and bytes to be sent.
my ($state, $delay, $fault, $trigger, @ends, @abandoned) = ('up', 0);

sub _serve
{
	my ($listener, $commands, $server) = @_;

	while (1)
	{
		my @active = $state eq 'up' ? @ends : ();
		my @sources = map { $_->{socket} } grep { $_->{peer}{unsent} eq '' } @active;
		my @sinks = map { $_->{socket} } grep { $_->{unsent} ne '' } @ends;
		my ($readable) = IO::Select->select(IO::Select->new($listener, $commands, @sources),
			IO::Select->new(@sinks));
		my %is_readable = map { $_ => 1 } @{ $readable // [] };

		_accept($listener, $server) if $is_readable{$listener};
		_receive($_) for grep { $is_readable{ $_->{socket} } } @active;
		_send($_) for grep { $_->{unsent} ne '' } @ends;
		if ($is_readable{$commands})
		{
			_obey(split ' ', ($commands->getline // last) =~ s/\n//r, 2);
			$commands->say($state);
		}
		_close_finished();
	}
	return;
}

sub _obey
{
	my ($command, $argument) = @_;

	$delay = $argument / 1000 if $command eq 'delay';
	return if $command eq 'state' || $command eq 'delay';
	undef $fault;
	if ($argument eq 'only_new') { push @abandoned, splice @ends; $state = 'up'; }
	elsif ($argument) { ($fault, $trigger) = ($command, $argument); }
	else { $state = $command; }
	return;
}

sub _accept
{
	my ($listener, $server) = @_;
	my $client = $listener->accept or return;
	my $upstream = $state ne 'cut' && IO::Socket::UNIX->new(Peer => $server) or return;
	my @pair = map { { socket => $_, unsent => '' } } $client, $upstream;

	$client->setsockopt(IPPROTO_TCP, TCP_NODELAY, 1);
	$_->blocking(0) for $client, $upstream;
	($pair[0]{peer}, $pair[1]{peer}) = reverse @pair;
	push @ends, @pair;
	return;
}

sub _receive
{
	my ($end) = @_;
	my $counts_bytes = $fault && $trigger =~ /^\d+$/;

	return if $state ne 'up';
	my $size = sysread $end->{socket}, $end->{peer}{unsent},
	  $counts_bytes && $trigger < 65_536 ? $trigger : 65_536;

	$end->{is_finished} = $end->{peer}{is_finished} = 1 if !$size;
	sleep $delay / 2 if $delay && $size && $size < 1000;
	return if !$size || !$fault;
	return if $counts_bytes ? ($trigger -= $size) > 0 : $end->{peer}{unsent} !~ $trigger;
	$end->{peer}{unsent} = '' if $fault eq 'lose';
	($state, $fault) = ($fault eq 'lose' ? 'cut' : $fault, undef);
	return;
}

# What cannot be sent because the reader has gone is dropped.
sub _send
{
	my ($end) = @_;
	my $size = syswrite $end->{socket}, $end->{unsent};

	substr $end->{unsent}, 0, $size // ($!{EAGAIN} ? 0 : length $end->{unsent}), '';
	return;
}

sub _close_finished
{
	close $_->{socket} for grep { $_->{is_finished} || $state eq 'cut' } @ends;
	@ends = grep { $_->{socket}->opened } @ends;
	return;
}

1;
