# A bank under load with three subscribers, and the checks of them that do not rely on the extension.
#
# Subscription "single" has one stream, "double" has two, and "pulled" is a pull subscription. Each
# has the name of its database, where an auditor looks at the books all the time.
package Soak::Bank;

use strict;
use warnings FATAL => 'all';

use Carp;
use PostgreSQL::Test::Utils;
use Replicate::Link;
use Replicate::Pull;
use Replicate::Test;
use Test::More;

my $for_ever = '--time=1000000000';

my @settings = (
	'restart_after_crash = on',
	"log_line_prefix = '%m [%p] %b %d %e '",
	'shared_buffers = 32MB',
	'wal_recycle = off',
	'jit = off');

# OPTIONS: rate, in transactions a second; settings, of the servers; links, to connect through them
sub new
{
	my ($class, %options) = @_;
	my $self = bless { rate => $options{rate}, names => [qw(double pulled single)] }, $class;

	$self->{publisher} = start_publisher('publisher', @settings, @{ $options{settings} });
	$self->{subscriber} = start_puller('subscriber', @settings, @{ $options{settings} });
	_shrink_wal($self->{$_}) for qw(publisher subscriber);
	$self->{link_to}{$_} = Replicate::Link->new($self->{$_})
	  for $options{links} ? qw(publisher subscriber) : ();

	my $pub = $self->{pub} = Replicate::Database->create($self->{publisher}, 'bank');
	$pub->sql(slurp_file('test/soak/bank.sql') . 'CREATE EXTENSION replicate');
	$pub->publish(schemas => '{public}');
	$self->_subscribe;
	return $self;
}

sub _subscribe
{
	my ($self) = @_;
	my %subs = map { $_ => Replicate::Database->create($self->{subscriber}, $_) } $self->names;

	$self->{subs} = \%subs;
	$_->sql(slurp_file('test/soak/books.sql')) for values %subs;
	$self->{pub}->subscribe($self->dsn($subs{single}), name => 'single');
	$self->{pub}->subscribe($self->dsn($subs{double}), name => 'double', streams => 2);
	$subs{pulled}
	  ->sql('CREATE EXTENSION replicate;' . pull_call($self->dsn($self->{pub}), name => 'pulled'));
	return $self->sync;
}

# Small segments make for quick backups.
sub _shrink_wal
{
	my ($node) = @_;

	$node->stop;
	system_or_bail('pg_resetwal', '--wal-segsize=1', $node->data_dir);
	return $node->start;
}

sub names
{
	my ($self) = @_;
	return @{ $self->{names} };
}

sub dsn
{
	my ($self, $db) = @_;
	my $link = $self->{link_to}{ $db->{node}->name };

	return $link ? $link->dsn($db) : $db->dsn;
}

# Runs a script on the publisher, if given, and waits for the subscribers. Returns its output.
sub sync
{
	my ($self, $sql) = @_;
	my $pub = $self->{pub};

	return $pub->sql(join ";\n", $sql // (), map { $pub->sync_call($_) } $self->names) =~ s/\n+$//r;
}

# Waits until all rows of replicate.status meet a condition.
sub wait_for_status
{
	my ($self, $condition) = @_;
	return $self->{pub}
	  ->wait_for("SELECT * FROM replicate.status WHERE ($condition) IS NOT TRUE", '');
}

# Starts a side's clients afresh, as a crash ends them: the load, or the auditors.
sub start_clients
{
	my ($self, $side) = @_;

	$_->kill_kill for @{ $self->{clients}{$side} };
	$self->{clients}{$side} =
	  [ $side eq 'publisher' ? $self->_start_load : $self->_start_auditors ];
	return;
}

sub _start_load
{
	my ($self) = @_;
	return $self->{pub}
	  ->start_pgbench($for_ever, "--rate=$self->{rate}", '--file=test/soak/load.sql',
		'--random-seed=' . int rand 1e9);
}

sub _start_auditors
{
	my ($self) = @_;
	return
	  map { $_->start_pgbench($for_ever, '--client=1', '--rate=5', '--file=test/soak/look.sql') }
	  values %{ $self->{subs} };
}

sub stop_load
{
	my ($self) = @_;
	return $self->{pub}->stop_pgbench(pop @{ $self->{clients}{publisher} });
}

# What a server has logged since the last call.
sub _read_log
{
	my ($self, $side) = @_;
	my $text = slurp_file($self->{$side}->logfile, $self->{read}{$side} // 0) =~ s/[^\n]+\z//r;

	$self->{read}{$side} += length $text;
	return $text;
}

# The checks return what they find wrong, as lines.

# Books that did not balance, errors that should never happen, and crashes that nobody has ordered.
# The named subscriptions' books are excused.
sub check_logs
{
	my ($self, @torn) = @_;
	my $excused = join '|', @torn;
	my @lines = map { split /\n/, $self->_read_log($_) } qw(publisher subscriber);

	$self->{looks} += grep { /the books of \w+ are balanced/ } @lines;
	return grep {
		/the books of (?!(?:$excused) )\w+ are wrong|^TRAP|(?<!53100) PANIC:| XX\d+ [A-Z]+:|terminated by signal (?![69]:)/
	} @lines;
}

# If the status has nothing to say from before a look until after it, the books must balance.
sub check_health
{
	my ($self, $name) = @_;
	my $health = "SELECT max(id) FROM replicate.history, replicate.status s
	               WHERE s.subscription = '$name' AND state = 'replicating' AND last_error IS NULL";
	my $before = $self->{pub}->sql($health) or return;
	my $verdict = $self->{subs}{$name}->sql('SELECT auditor.verdict()');

	return if $verdict !~ /^wrong/ || $self->{pub}->sql($health) ne $before;
	return "$name looks healthy, but its books are $verdict";
}

# Under load, wait_for_sync must not return before a subscriber has what came before the call.
sub check_sync
{
	my ($self) = @_;
	my $tick = $self->sync('SELECT tick FROM clock');

	return map { "$_ is in sync without tick $tick" }
	  grep { $self->{subs}{$_}->sql('SELECT tick FROM clock') < $tick } $self->names;
}

# Ends the load, and compares every row.
sub check_contents
{
	my ($self) = @_;

	$self->stop_load;
	$self->sync;
	my $expected = $self->{pub}->contents;
	return map { _differences($_, $expected, $self->{subs}{$_}->contents) } $self->names;
}

sub _differences
{
	my ($name, $expected, $seen) = @_;
	my %tables = (%$expected, %$seen);

	return grep { !/: (.*) instead of \1$/ } map {
		sprintf "%s, %s: %s instead of %s", $name, $_, $seen->{$_} // 'none',
		  $expected->{$_} // 'none'
	} sort keys %tables;
}

# Repairs and mends would cover up a wrong delivery. There must be none since the given time, but
# for those that a condition on replicate.conflicts excuses, and the mends of the named subscriptions.
# Nor may a validation have found drift, but in table branch, which is damaged on purpose.
sub check_repairs
{
	my ($self, $since, $excuse, @mended) = @_;

	return split /\n/, $self->{pub}->sql(
		"SELECT left(c::text, 300) FROM replicate.conflicts c
		  WHERE at >= '$since' AND ($excuse) IS NOT TRUE LIMIT 20;
		 SELECT h::text FROM replicate.history h
		  WHERE at >= '$since' AND event IN ('mending', 'stopped')
		    AND subscription <> ALL (string_to_array('@mended', ' '));
		 SELECT v::text FROM replicate.validations v
		  WHERE at >= '$since' AND missing + extra + different > 0 AND table_name <> 'public.branch'");
}

1;
