# A change that is too large to capture stops only the subscriptions that need it.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $subscriber = start_subscriber();
my ($pub, $sub) = replicated_pair(
	start_publisher(), $subscriber, 'oversized', q{
	CREATE TABLE huge (id int PRIMARY KEY, a text COMPRESSION lz4, b text COMPRESSION lz4);
	CREATE TABLE small (id int PRIMARY KEY);
});
my $other = Replicate::Database->create($subscriber, 'other');
$pub->call('create_publication', 'other', '{small}');
$pub->subscribe($other, name => 'other', publication => 'other');
$pub->sync('other');

$pub->sql(
	"CREATE TEMP TABLE half (value text COMPRESSION lz4);
	 INSERT INTO half VALUES (repeat(repeat('x', 1000000), 550));
	 INSERT INTO huge VALUES (1, 'fits');
	 BEGIN;
	 INSERT INTO small VALUES (1);
	 INSERT INTO huge SELECT 2, value, value FROM half;
	 COMMIT");
stops_with($pub, qr/huge/, 'a row of over 1 GB');
like($pub->status('hint'), qr/reinitialize/, 'the hint is to reinitialize');
is($sub->sql('SELECT count(*) FROM small'), 0, 'nothing of its transaction is applied');
$pub->sync('other');
is($other->sql('TABLE small'), 1, 'capture and the other subscription go on');

$pub->sql('DELETE FROM huge WHERE id = 2');
$pub->call('reinitialize', 's');
converges($pub, $sub, 'once the row is gone, reinitialize gets past it');

done_testing();
