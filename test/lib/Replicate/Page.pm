# A page of the manual, whose examples are run as they stand but for their connection strings.
package Replicate::Page;

use strict;
use warnings FATAL => 'all';

use Carp;
use PostgreSQL::Test::Utils;
use Test::More;

# new(FILE, HOST => DATABASE...): the hosts are those that the examples name.
sub new
{
	my ($class, $file, %hosts) = @_;
	my @parts = slurp_file($file) =~ /^ *```(sql|sh|ini)\n(.*?)^ *```/msg;
	my @examples;

	while (my ($language, $text) = splice @parts, 0, 2)
	{
		push @examples, { language => $language, text => $text };
	}
	return bless { file => $file, hosts => \%hosts, examples => \@examples }, $class;
}

# The first example that matches. The servers' superuser need not be called postgres.
sub example
{
	my ($self, $pattern) = @_;
	my ($example) = grep { $_->{text} =~ $pattern } @{ $self->{examples} };

	croak "$self->{file} has no example like $pattern" unless $example;
	$example->{is_used} = 1;
	return $example->{text} =~
	  s/host=(\w+) dbname=\w+(?: user=postgres)?/$self->{hosts}{$1}->dsn/ger;
}

# Runs that example in a database and returns its output. Dies if it fails.
sub run
{
	my ($self, $db, $pattern) = @_;
	return $db->sql($self->example($pattern));
}

sub is_covered
{
	my ($self) = @_;
	my @unused = grep { $_->{language} eq 'sql' && !$_->{is_used} } @{ $self->{examples} };
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return is_deeply([ map { $_->{text} } @unused ], [], "all SQL of $self->{file} has run");
}

1;
