# An idle installation uses no CPU and writes no WAL.
use strict;
use warnings FATAL => 'all';

use List::Util qw(sum);
use PostgreSQL::Test::Utils;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'autovacuum = off');
my $subscriber = start_subscriber('subscriber', 'autovacuum = off');
my ($pub, $sub) = replicated_pair($publisher, $subscriber, 'idle');

$pub->sql("INSERT INTO item VALUES (4, 'the last change')");
converges($pub, $sub, 'replication works');
my @pids = $pub->worker_pids;

sub counters
{
	my $wal = "SELECT pg_current_wal_insert_lsn() - '0/0'";

	return {
		publisher_wal => $pub->sql($wal),
		subscriber_wal => $sub->sql($wal),
		ticks =>
		  sum(map { (split / /, slurp_file("/proc/$_/stat") =~ s/.*\) //r)[ 11, 12 ] } @pids),
		wakeups => sum(map { slurp_file("/proc/$_/status") =~ /^voluntary_ctxt\D*(\d+)/m } @pids),
	};
}

# For five seconds. The server itself logs its running transactions once after the last write.
my %limit = (publisher_wal => 100, subscriber_wal => 100, ticks => 3, wakeups => 50);

# The last change is followed by some bookkeeping, so it takes one quiet period out of a few.
my %used;
for (1 .. 4)
{
	my $before = counters();
	sleep 5;
	my $after = counters();

	%used = map { $_ => $after->{$_} - $before->{$_} } keys %limit;
	last unless grep { $used{$_} > $limit{$_} } keys %limit;
}
cmp_ok($used{$_}, '<=', $limit{$_}, "$_ while idle") for sort keys %limit;

done_testing();
