# The publisher is lost under load, a subscriber takes its place, and it comes back.
use strict;
use warnings FATAL => 'all';

use Replicate::Roles;
use Replicate::Test;
use Test::More;

my ($east, $west, $plain) = (start_publisher('east'), start_publisher('west'), start_subscriber());
my ($old, $new) = replicated_pair($east, $west, 'ledger', $LEDGER);
my %others = map { $_ => Replicate::Database->create($plain, $_) } qw(texas forgotten);
$old->subscribe($others{$_}, name => $_) for sort keys %others;
$old->sync($_) for sort keys %others;
my $promote = runbook('promote', tx1 => $others{texas});

fails_with(
	$old,
	runbook('rejoin', ny1 => $old),
	qr/not been promoted/,
	qr/switchover/, 'nothing to rejoin');
ok(takes_writes($old), 'which fences nothing');

# The subscriber misses the last transactions, of which another has some.
my $writers = start_writers($old, $old);
wait_for_writes($writers);
$old->pause_subscription;
wait_for_writes($writers);
$old->sync('texas');
$old->pause_capture;
wait_for_writes($writers);
$east->stop('immediate');
$east->start;
my ($committed) = stop_writers($writers);
$old->sql("SELECT replicate.resume_subscription('s')");
$east->stop('immediate');
my $unsent = lost_rows($new, $committed);
cmp_ok(scalar @$unsent, '>=', 40, 'committed transactions are missing');
like($new->sql(runbook('positions')), qr/^s\|\w+\/\w+\|/, 'the position can be read');

fails_with(
	$new,
	$promote =~ s/promote\('s'/promote('t'/r,
	qr/not the subscriber of "t"/,
	qr/listed/, 'a wrong name');
fails_with(
	$new,
	$promote =~ s/"texas"/"ohio"/r,
	qr/not the subscriber of "ohio"/,
	qr/Name/, 'also of another');
like(notices($new, $promote), qr/"texas" is ahead/,
	'promotion warns of a subscriber that is ahead');
fails_with($new, $promote, qr/not the subscriber/, qr/\S/, 'and happens once');

$writers = start_writers($new, $new);
wait_for_writes($writers);
$new->sql('CREATE TABLE later AS SELECT 1 AS id');
$new->sync('texas');

$east->start;
$old->call('resume_capture');
$old->sql("INSERT INTO entry (tag) VALUES ('stray')");
stops_with($old, qr/promoted|adopted/, 'the former publisher');
$old->wait_for("SELECT state FROM replicate.status WHERE subscription = 'texas'", 'stopped');
$old->call('reinitialize', 's');
stops_with($old, qr/promoted|adopted/, 'which cannot start over');
$old->call('adopt');
$old->call('resume_subscription', 's');
stops_with($old, qr/promoted|adopted/, 'or adopt');
is($_->sql("SELECT count(*) FROM entry WHERE tag = 'stray'"), 0, 'it delivers nothing')
  for $new, $others{texas};

fails_with(
	$old,
	runbook('rejoin', ny1 => $others{texas}),
	qr/does not lead to the publisher/,
	qr/Name/, 'rejoining by a wrong way');
my $count = $old->sql(runbook('rejoin', ny1 => $old));
my $listing = $old->sql(runbook('unsent'));
my @listed = $listing =~ /INSERT INTO public\.entry .*'([-\w]{36}|stray)'/g;
my %is_listed = map { $_ => 1 } @listed;
is_deeply([ grep { !$is_listed{$_} } @$unsent, 'stray' ], [], 'the unsent changes are kept');
is_deeply(lost_rows($new, \@listed), \@listed, 'and no others');
is(scalar @listed, scalar keys %is_listed, 'each once');
is( $count,
	$old->sql('SELECT count(DISTINCT lsn) FROM replicate.unsent_changes'),
	'their number is returned');
ok(!takes_writes($old), 'the former publisher is fenced');
is($old->sql('SELECT count(*) FROM replicate.status'), 0, 'and has no subscriptions');

$new->sync($_) for 's', sort keys %others;
wait_for_writes($writers);
($committed, my $errors) = stop_writers($writers);
is($errors, '', 'the new publisher meets no duplicate key');
is_deeply(lost_rows($new, $committed), [], 'and loses no row');
$new->sync($_) for 's', sort keys %others;
is_deeply($_->contents, $new->contents, "$_->{name} is equal to it")
  for $old, @others{ sort keys %others };

# A former publisher knows its publication. The lost one's session is in the middle of a transaction.
my $lock = $old->session('BEGIN; SELECT FROM total FOR UPDATE');
$new->sql('UPDATE total SET entries = -1');
$old->blocked_pid;
$old->sql("SELECT replicate.promote('s')");
is($old->sql('SELECT publication, whole_database FROM replicate.publications'),
	'p|t', 'and publishes it again');
ok(takes_writes($old), 'without the fence');
$lock->quit;
is($new->sql(runbook('rejoin', ny1 => $new)), 1, 'that transaction counts as unsent');
$old->sync;
$old->sql(runbook('switchover', ny1 => $old));
$new->sql("INSERT INTO entry (tag) VALUES ('last')");
$new->sync($_) for 's', sort keys %others;
is_deeply($_->contents, $new->contents, "after a switchover $_->{name} is equal")
  for $old, $others{texas};

done_testing();
