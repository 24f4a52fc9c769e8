# Whatever goes wrong, no transaction is lost, doubled, torn or reordered, or only looks delivered.
#
# A round has an incident, a few blows, and then the checks. Each kind of fault comes once before
# any comes again. This is where the run ends, unless "make soak" asks for more.

use strict;
use warnings FATAL => 'all';

use lib 'test/soak';

use List::Util qw(shuffle sum0);
use Replicate::Test;
use Soak::Bank;
use Soak::Blows;
use Soak::Chores;
use Soak::FullDisk;
use Soak::Incidents;
use Test::More;

my $goal = $ENV{REPLICATE_SOAK_FAULTS};

allow_full_disks();
my $bank = Soak::Bank->new(
	rate => 60,
	links => 1,
	settings => [ 'replicate.link_timeout = 2s', 'replicate.queue_history_size = 8MB' ]);
my $pub = $bank->{pub};

my (%decks, %counts);

sub any_of
{
	my (@choices) = @_;
	return $choices[ rand @choices ];
}

sub strike
{
	my ($faults, @arguments) = @_;
	my $deck = $decks{$faults} //= [];

	@$deck = shuffle sort keys %$faults if !@$deck;
	my $kind = pop @$deck;
	note $kind;
	$counts{$kind}++;
	return $faults->{$kind}->($bank, @arguments);
}

sub is_done
{
	return $goal ? sum0(values %counts) >= $goal : keys %counts == keys(%BLOWS) + keys %INCIDENTS;
}

# The short run spreads the blows over its rounds.
sub count_blows
{
	return 1 + int rand 6 if $goal;
	return @{ $decks{ \%BLOWS } // [] } > @{ $decks{ \%INCIDENTS } } + 1 ? 2 : 1;
}

# Returns what has been found wrong.
sub play_round
{
	my $since = $pub->sql('SELECT now()');
	my %incident = strike(\%INCIDENTS, any_of($bank->names));
	my @torn = @{ $incident{tears} // [] };
	my @problems = map { $bank->check_health($_) } @torn;

	for (1 .. count_blows())
	{
		$pub->sql(any_of(@ADDITIONS, @TABLE_CHORES, $incident{mends} ? () : @ALTERATIONS))
		  if rand 2 < 1;
		strike(\%BLOWS);
		push @problems, map { $bank->check_health($_) } @torn;
	}
	$incident{finish}->() if $incident{finish};

	push @problems, $bank->check_sync, $bank->check_contents,
	  $bank->check_repairs($since, $incident{excuse} // 'false', @{ $incident{mends} // [] });
	$bank->wait_for_status("state = 'replicating' AND last_error IS NULL");
	return @problems, $bank->check_logs(@torn);
}

my $seed = seed_random();
my $start = time;
$bank->start_clients('subscriber');
for (my $round = 1; !is_done(); $round++)
{
	$bank->start_clients('publisher');
	is(join("\n", play_round()), '', "round $round") or last;
	$bank->sync(tidy_up());
	diag sprintf '%d faults after %d s', sum0(values %counts), time - $start
	  if $round % 10 == 0 && $goal;
}
cmp_ok($bank->{looks}, '>', 0, 'the auditors have looked at the books');

if ($goal)
{
	diag sprintf '%5d  %s', $counts{$_}, $_ for sort keys %counts;
	diag sprintf '%5d  faults with seed %d in %d s; %d transactions, %d looks at the books',
	  sum0(values %counts), $seed, time - $start, $pub->sql('SELECT tick FROM clock'),
	  $bank->{looks};
}

# The checks are worth something only if they can fail.
my $since = $pub->sql('SELECT now()');
$bank->sync('SELECT teller.transfer(1, 2, 3)');
$bank->{subs}{single}->sql('INSERT INTO ledger TABLE ledger');
like(
	wait_until('an auditor', sub { ($bank->check_logs)[0] }),
	qr/single are wrong: ledger/,
	'an auditor finds a doubled entry');
$bank->start_clients('publisher');
like(join("\n", $bank->check_contents), qr/^single, public.ledger/, 'and so does the comparison');
ok(wait_until('a look', sub { ($bank->check_health('single'))[0] }), 'the status is found wanting');
$pub->sql("SELECT replicate.resync('single', '{ledger}')");
like(join("\n", $bank->check_repairs($since, 'false')),
	qr/ledger.*extra/, 'a resync cannot hide it');

done_testing();
