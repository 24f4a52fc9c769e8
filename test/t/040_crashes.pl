# Under pgbench, the subscriber's books always balance, whatever crashes and when.
use strict;
use warnings FATAL => 'all';

use List::Util qw(shuffle);
use Replicate::Test;
use Test::More;

my $seed = seed_random();
my $publisher = start_publisher('publisher', 'restart_after_crash = on');
my $subscriber = start_subscriber('subscriber', 'restart_after_crash = on');

my ($pub, $sub) = database_pair($publisher, $subscriber, 'bank', '');
$pub->init_pgbench;
$pub->publish;
$pub->subscribe($sub);
$pub->sync;

# Every transaction adds the same amount to all four, so half of one shows.
my $books = q{
	SELECT count(DISTINCT total) = 1, (SELECT count(*) FROM pgbench_history)
	  FROM (SELECT sum(abalance) FROM pgbench_accounts UNION ALL
			SELECT sum(tbalance) FROM pgbench_tellers UNION ALL
			SELECT sum(bbalance) FROM pgbench_branches UNION ALL
			SELECT coalesce(sum(delta), 0) FROM pgbench_history) AS books (total);
};

# Looks at the books until it has seen them in so many states.
sub books_balance
{
	my ($states, $test_name) = @_;
	my %seen;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	wait_until(
		'the books to change',
		sub {
			$seen{$_} = 1 for split /\n/, $sub->sql($books x 3);
			keys %seen >= $states;
		});
	return is(join(' ', grep { !/^t/ } keys %seen), '', $test_name);
}

my $load = $pub->start_pgbench("--random-seed=$seed");
books_balance(60, 'the books balance at every look');

my %crashes = (
	'the publisher' => sub { crash($publisher) },
	'the subscriber' => sub { crash($subscriber) },
	"the agent's session" => sub {
		my $query = "SELECT min(pid) FROM pg_stat_activity WHERE datname = 'bank'
		                AND backend_type = 'client backend' AND application_name !~ '\\.pl\$'";
		crash($subscriber, wait_until('the session', sub { $sub->sql($query) }));
	});
for my $kind ('launcher', 'manager', 'log reader', 'queue writer', 'agent')
{
	$crashes{"the $kind"} = sub { crash($publisher, $pub->worker_pid($kind)) };
}

for my $victim (shuffle((sort keys %crashes) x 2))
{
	$pub->wait_for_history(1 + int rand 500);
	$crashes{$victim}->();

	$pub->stop_pgbench($load);
	$load = $pub->start_pgbench('--random-seed=' . int rand 1e9);
	books_balance(3, "they balance after a crash of $victim");
}

$pub->stop_pgbench($load);
converges($pub, $sub, 'both sides are equal, without a conflict');

done_testing();
