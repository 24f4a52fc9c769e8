# A bulk load holds up a subscriber: the whole story, by the commands of its runbook.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Backlog;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

my $schema = q{
	CREATE TABLE accounts (id int PRIMARY KEY, note text);
	CREATE TABLE archive (id int PRIMARY KEY, note text);
};

my %command;
@command{qw(status progress pending browse whole table confirm make_good validate delay)} =
  my @all = slurp_file('docs/runbook-backlog.md') =~ /^```sql\n(.*?)^```/msg;
is(scalar @all, scalar keys %command, 'every command of the runbook is known here');

# Which accounts arrive without the load
my %arrivals = (whole => 'later', table => 'loaded later');

for my $extent (sort keys %arrivals)
{
	my ($pub, $sub) = replicated_pair($publisher, $subscriber, "skip_$extent", $schema);
	my $lsn = '';
	my $run = sub { $pub->sql($command{ $_[0] } =~ s/'delaware'/'s'/gr =~ s{2/5A3C2F8}{$lsn}gr) };

	# At this size it takes a lock to make the load last.
	my $lock = block_bulk_load($sub, 'archive');
	enqueue(
		$pub,
		"INSERT INTO accounts VALUES (1, 'loaded');" . bulk_load('archive'),
		"INSERT INTO accounts VALUES (2, 'later')");
	$sub->blocked_pid;

	like(
		$run->('status'),
		qr/^replicating\|[\d.]+\|${\ ($BULK_ROWS + 2)}\|.*\|(large transaction|a lock)/,
		"$extent: the status shows the backlog and its cause");
	like($run->('progress'), qr/\[#+\.+\]/, 'the load is partly applied');
	($lsn) = $run->('pending') =~
	  /^(\S+?)\|${\ ($BULK_ROWS + 1)}\|.*"public.archive": $BULK_ROWS\b.*\|t\|\d+$/m;
	ok($lsn, 'it is found, with its tables');
	like($run->('browse'), qr/INSERT INTO public\.archive/, 'its commands can be read');

	$run->($extent);
	$pub->sync;
	is( $sub->sql(
			"SELECT string_agg(note, ' ' ORDER BY id), (SELECT count(*) FROM archive)
	                FROM accounts"),
		"$arrivals{$extent}|0",
		'after the skip the rest flows');
	$lock->quit;
	like($run->('confirm'), qr/^\Q$lsn\E\|.*public\.archive.*\|$/, 'the skip is confirmed');
	like($run->('status'), qr/incomplete.*apply_skipped/, 'the status does not hide it');

	$pub->sql(
		"UPDATE archive SET note = 'newer' WHERE id <= 10;
		 DELETE FROM archive WHERE id BETWEEN 6 AND 20");
	like(
		$run->('make_good'),
		qr/^public\.archive\|${\ ($BULK_ROWS - 20)}\|0\|0$/m,
		'the rows that are still missing are sent');
	is_deeply($sub->contents, $pub->contents, 'both sides are equal');
	like($run->('validate'), qr/\A(.*\|0\|0\|0\n?){2}\z/, 'as validation confirms');
	is($pub->status('state, skipped, last_error'), 'replicating|0|', 'the status is clear');

	$run->('delay');
	is($pub->sql('SELECT apply_delay FROM replicate.subscriptions'), '00:15:00', 'a delay is set');
}

done_testing();
