# Replicates each file of test/cases, once as it happens and once as one backlog.
#
# The part after "-- @setup" runs before the first copy, and that after "-- @changes" after it.
use strict;
use warnings FATAL => 'all';

use File::Basename;
use PostgreSQL::Test::Utils;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

for my $file (glob 'test/cases/*.sql')
{
	my $case = basename($file, '.sql');
	my ($setup, $changes) = split /^-- \@changes$/m, slurp_file($file);

	for my $mode (qw(live backlog))
	{
		my $ran = eval {
			my ($pub, $sub) = replicated_pair($publisher, $subscriber, "${case}_$mode", $setup);

			$mode eq 'live' ? $pub->sql($changes) : $pub->backlog($changes);
			converges($pub, $sub, "$case, $mode");
			1;
		};
		$ran or fail("$case, $mode") or diag($@);

		# Frees the workers and the slot for the next case.
		$publisher->safe_psql("${case}_$mode", 'DROP EXTENSION IF EXISTS replicate');
	}
}

done_testing();
