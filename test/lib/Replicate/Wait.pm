# The one way in which tests wait.
package Replicate::Wait;

use strict;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';
use List::Util qw(min);
use PostgreSQL::Test::Utils;
use Time::HiRes qw(sleep);

our @EXPORT_OK = qw(wait_until);

# Returns the first true value of CONDITION, or dies. WHAT may be a function, to tell what was seen.
sub wait_until
{
	my ($what, $condition) = @_;
	my $deadline = time + $PostgreSQL::Test::Utils::timeout_default;
	my $pause = 0.03;

	while (time <= $deadline)
	{
		my $value = $condition->();
		return $value if $value;
		sleep $pause;
		$pause = min($pause * 1.5, 0.2);
	}
	confess 'timed out waiting for ' . (ref $what ? $what->() : $what);
}

1;
