# A subscriber whose answers are not those of PostgreSQL.
use strict;
use warnings FATAL => 'all';

use IO::Socket::INET;
use PostgreSQL::Test::Utils;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $pub = Replicate::Database->create($publisher, 'odd');
my $listener = IO::Socket::INET->new(LocalAddr => '127.0.0.1', Listen => 1)
  or die "could not listen: $!";
my $dsn = 'host=127.0.0.1 sslmode=disable gssencmode=disable port=' . $listener->sockport;

$pub->sql('CREATE EXTENSION replicate');
$pub->publish;

sub message
{
	my ($type, $body) = @_;
	return $type . pack('N', 4 + length $body) . $body;
}

for my $case ([ 'COPY in', 'G' ], [ 'COPY out', 'H' ], [ 'COPY both ways', 'W' ])
{
	my ($what, $type) = @$case;
	my $offset = -s $publisher->logfile;
	my $call = $pub->start_sql($pub->subscribe_call($dsn));
	my $peer = $listener->accept;

	sysread $peer, my $request, 10_000;
	syswrite $peer, message('R', pack 'N', 0) . message('Z', 'I');
	sysread $peer, $request, 10_000;
	syswrite $peer, message($type, pack 'Cn', 0, 0);
	$call->finish;
	like(
		slurp_file($publisher->logfile, $offset),
		qr/ERROR: .*an answer that PostgreSQL would not/,
		"a query that is answered with $what is an error");
}

done_testing();
